"""Records with chosen figures, for tests of what formats and reads them."""

from pathlib import Path
from typing import Any

from megatron_plugin import FastCkptConfig, SaveRecord
from megatron_plugin.timing.reporter import reporter

_FIGURES = {
    "blocked_s": 2.0,
    "durable_s": 2.0,
    "wait_s": 0.0,
    "plan_s": 0.1,
    "stage_s": 0.3,
    "write_s": 1.6,
    "commit_s": 0.2,
    "bytes": 4000,
    "throughput_gb_s": 2e-6,
    "slowest_rank": 0,
    "rank_skew": 1.0,
    "overhead_pct": 2.0,
    "slowest_host": "node0",
    "ranks": 2,
    "backend": "direct",
    "asynchronous": False,
}


def save_record(run_directory: str | Path, step: int, **figures: Any) -> SaveRecord:
    return SaveRecord(step=step, path=f"{run_directory}/iter_{step:07d}", **_FIGURES | figures)


def report_save(run_directory: str | Path, step: int, **figures: Any) -> SaveRecord:
    record = save_record(run_directory, step, **figures)
    reporter.report(record, FastCkptConfig())
    return record
