"""Finds out whether all ranks make a call, where a collective would hang if some don't."""

import collections
import os
import time

from ..util.torch_private import rendezvous_store
from .ranks import Ranks

_PATIENCE_S, _LOOK_AGAIN_S = 10.0, 0.01
_calls = collections.Counter[str]()


def all_arrive(name: str) -> bool:
    """All that call it get the same answer. After one call that some ranks left out, none waits again."""
    if (size := Ranks().size) == 1:
        return True
    _calls[name] += 1
    store, job = rendezvous_store(), f"fast_ckpt/arrivals/{os.environ.get('TORCHELASTIC_RESTART_COUNT')}"
    key, deadline = f"{job}/{name}/{_calls[name]}", time.monotonic() + _PATIENCE_S
    arrived = store.add(key, 1)
    while arrived < size and time.monotonic() < deadline and not store.check([f"{job}/uneven"]):
        time.sleep(_LOOK_AGAIN_S)
        arrived = store.add(key, 0)
    if store.compare_set(f"{key}/verdict", "", "all" if arrived == size else "some") == b"all":
        return True
    store.set(f"{job}/uneven", "")
    return False
