import json
import shutil

import pytest

from megatron_plugin.timing import watch
from megatron_plugin.timing.reporter import reporter
from megatron_plugin.timing.sinks import LOG_NAME
from tests.support.records import report_save, save_record

SLOW, LAGGARD = "Slow checkpoint save", "One rank keeps finishing last"
LARGE = {"bytes": 20 << 20}


def alerts(directory, saves):
    watcher = watch.Watch()
    records = [save_record(directory, step, **figures) for step, figures in enumerate(saves)]
    return [(record.step, alert.title) for record in records for alert in watcher.alerts(record)]


@pytest.mark.parametrize(
    ("seconds", "expected"),
    [
        ([2, 2, 2, 7, 9, 2], [(3, SLOW)]),
        ([2, 2, 2, 5], []),
        ([30, 2, 2, 2], []),
        ([0.01, 0.01, 0.01, 0.5], []),
    ],
    ids=["slow-twice", "a-little-slow", "slow-first-save", "too-short-to-matter"],
)
@pytest.mark.parametrize("field", ["blocked_s", "write_s"])
def test_a_save_much_slower_than_the_median_alerts_once(tmp_path, field, seconds, expected):
    assert alerts(tmp_path, [{field: value} for value in seconds]) == expected


@pytest.mark.parametrize(
    ("last", "skew", "expected"),
    [([1, 1, 1, 1], 2.0, [(2, LAGGARD)]), ([1, 1, 0, 1], 2.0, []), ([1, 1, 1, 1], 1.1, [])],
)
def test_a_rank_that_is_far_behind_again_and_again_alerts_once(tmp_path, last, skew, expected):
    assert alerts(tmp_path, [{"slowest_rank": rank, "rank_skew": skew, **LARGE} for rank in last]) == expected


def test_saves_of_a_few_kilobytes_blame_no_rank(tmp_path):
    assert alerts(tmp_path, [{"rank_skew": 3.0, "bytes": 4000}] * 9) == []


def test_an_alert_comes_again_after_the_quiet_time(tmp_path, monkeypatch):
    monkeypatch.setattr(watch, "_QUIET_S", 0)
    assert alerts(tmp_path, [{"rank_skew": 2.0, **LARGE}] * 4) == [(2, LAGGARD), (3, LAGGARD)]


def test_low_space_reaches_the_console_and_the_log_once(tmp_path, capsys):
    free = shutil.disk_usage(tmp_path).free
    for step, nbytes in enumerate([free // 8, free, free]):
        report_save(tmp_path, step, bytes=nbytes)
        reporter.flush()
    events = [json.loads(line)["event"] for line in (tmp_path / LOG_NAME).read_text().splitlines()]
    assert events == ["save", "save", "alert", "save"]
    assert f"fewer than two more checkpoints: {tmp_path} has" in capsys.readouterr().err


def test_linked_saves_do_not_make_written_ones_look_slow(tmp_path):
    linked, written = {"bytes": 0, "write_s": 0.01}, {"write_s": 5}
    assert alerts(tmp_path, [linked, linked, written] * 4) == []


def test_a_filesystem_that_reports_no_size_is_not_taken_for_full():
    assert shutil.disk_usage("/proc") == (0, 0, 0)  # as a CephFS can
    assert alerts("/proc", [LARGE]) == []
