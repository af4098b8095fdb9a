"""Shows whether what a failed load held is freed before the next one starts."""

import functools
import gc
import weakref

import torch


def watch_attempts(owner, name, note):
    """Calls `note(count)` at each call of `owner.name` after a failed one, with the frames still alive."""
    original, failed = getattr(owner, name), []
    gc.disable()  # so that nothing is freed by luck

    @functools.wraps(original)
    def attempt(*args, **kwargs):
        if failed:
            note(sum(tensor() is not None for tensor in failed))
        held = torch.zeros(1)
        try:
            return original(*args, **kwargs)
        except BaseException:
            failed.append(weakref.ref(held))
            raise

    setattr(owner, name, attempt)
