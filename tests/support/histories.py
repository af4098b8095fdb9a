"""Plays seeded histories of events against a model. `RUN_HISTORIES` sets how many."""

import contextlib
import os
import random

_EVENTS = 20


def play(new_model, next_event, histories):
    """`next_event(model, chance)` returns the name of a method that can happen now, and its arguments."""
    for seed in range(int(os.environ.get("RUN_HISTORIES", histories))):
        chance, history = random.Random(seed), []
        keep = chance.choice([None, 1, 2, 3])
        with contextlib.closing(new_model(keep)) as model:
            try:
                model.restart(0)
                for _ in range(_EVENTS):
                    history.append(event := next_event(model, chance))
                    getattr(model, event[0])(*event[1:])
            except BaseException as error:
                error.add_note("\n".join(map(str, [f"History {seed}, with {keep=}:", *history])))
                raise
