"""Pure Python beside a background save: it never offers the GIL, so it shows who takes it."""

import time
from collections.abc import Callable

from .contender import Figures

_STEP_S = 0.05  # between two polls
_IDLE_S, _IDLE_SHARE_OF_A_CPU, _MAX_SETTLING_S = 0.05, 0.1, 120


def spin(seconds: float) -> tuple[int, float]:
    """Returns its turns and the longest gap between two."""
    turns, longest, last = 0, 0.0, time.perf_counter()
    end = last + seconds
    while last < end:
        now = time.perf_counter()
        turns, longest, last = turns + 1, max(longest, now - last), now
    return turns, longest


def idle_rate(seconds: float = 4 * _STEP_S) -> float:
    return spin(seconds)[0] / seconds


def spin_until(is_done: Callable[[], object], idle_rate: float) -> Figures:
    """`is_done` is called between steps, as a training loop polls. Its time is reported apart."""
    turns, spun_s, longest, polled_s, longest_poll = 0, 0.0, 0.0, 0.0, 0.0
    while True:
        started = time.perf_counter()
        more, gap = spin(_STEP_S)
        spun = time.perf_counter()
        done, poll_s = is_done(), time.perf_counter() - spun
        turns, spun_s, polled_s = turns + more, spun_s + spun - started, polled_s + poll_s
        longest, longest_poll = max(longest, gap), max(longest_poll, poll_s)
        if done:
            return {
                "loop_rate_lost": 1 - turns / spun_s / idle_rate,
                "longest_gap_s": longest,
                "spun_s": spun_s,
                "polled_s": polled_s,
                "longest_poll_s": longest_poll,
            }


def wait_for_background_work() -> None:
    """Until this process is idle, as a job's first steps give it time to prepare memory."""
    deadline = time.monotonic() + _MAX_SETTLING_S
    while time.monotonic() < deadline:
        before = time.process_time()
        time.sleep(_IDLE_S)
        if time.process_time() - before < _IDLE_S * _IDLE_SHARE_OF_A_CPU:
            return
