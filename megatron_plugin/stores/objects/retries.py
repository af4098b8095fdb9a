"""How long and how often a request is repeated. `failures.py` says which ones are."""

import math
import random
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

from ...errors import describe
from ...util.notices import warn_once
from .failures import Transient

T = TypeVar("T")
_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 0.1, 10.0
# Obstore's retries keep their first signature, whose keys may have only five minutes left.
_SIGNATURE_LASTS_S = 240.0


class Retries:
    def __init__(self, timeout: float) -> None:
        # Ending a little before `timeout` lets the error name the server's answer.
        self._patience_s = timeout * 0.9
        self._longest_pause_s = min(_LONGEST_PAUSE_S, timeout / 32)

    def run(self, request: Callable[[], T], since: float | None = None) -> T:
        """Repeats `request` while it fails transiently. `since` is when an earlier try of it began."""
        deadline, pause = (since or time.monotonic()) + self._patience_s, _FIRST_PAUSE_S
        while True:
            try:
                return request()
            except Transient as error:
                if time.monotonic() + pause > deadline:
                    raise
                warn_once(f"{describe(error)}; trying again until the timeout", key="retrying")
            time.sleep(random.SystemRandom().uniform(pause / 2, pause))
            pause = min(2 * pause, self._longest_pause_s)

    def has_time(self, since: float) -> bool:
        return time.monotonic() - since < self._patience_s

    def brief(self) -> dict[str, Any]:
        """Obstore's settings under `run`. They are brief because obstore also repeats a final 501."""
        return {"retry_timeout": timedelta(seconds=self._longest_pause_s)}

    def for_parts(self) -> dict[str, Any]:
        """Obstore's settings for a multipart upload, whose requests `run` can't repeat one by one."""
        seconds = min(self._patience_s, _SIGNATURE_LASTS_S)
        return {
            "retry_timeout": timedelta(seconds=seconds),
            "max_retries": math.ceil(seconds / _FIRST_PAUSE_S),
            "backoff": {
                "init_backoff": timedelta(seconds=_FIRST_PAUSE_S),
                "max_backoff": timedelta(seconds=max(_FIRST_PAUSE_S, self._longest_pause_s)),
                "base": 3,  # with 2, its random pauses hardly grow
            },
        }
