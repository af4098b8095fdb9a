import dataclasses
import functools
import json
import sys
import threading
import time

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

from megatron_plugin import FastCkptConfig, SaveRecord, add_sink
from megatron_plugin.timing.clock import Clock
from megatron_plugin.timing.reporter import reporter
from megatron_plugin.timing.sinks import LOG_NAME, to_tensorboard
from megatron_plugin.timing.timed_save import TimedSave
from tests.support.records import report_save, save_record


def lines(path):
    reporter.flush()
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_every_sink_shows_a_delay_inside_the_save(tmp_path, capsys):
    seen, writer = [], SummaryWriter(tmp_path / "board")
    add_sink(seen.append)
    reporter.attach("TensorBoard", functools.partial(to_tensorboard, writer=writer))
    timed = TimedSave(7, str(tmp_path / "model.ckpt"), FastCkptConfig())
    with timed.blocking():
        time.sleep(0.2)
        (tmp_path / "model.ckpt").write_bytes(bytes(1000))
    timed.conclude()
    record = timed.record
    timed.conclude()
    assert timed.record is record

    (line,) = lines(tmp_path / LOG_NAME)
    writer.close()
    assert record.blocked_s >= 0.2 and record.durable_s >= 0.2 and record.bytes == 1000
    assert seen == [record]
    assert line.items() >= {"event": "save", "format": 1, **dataclasses.asdict(record)}.items()
    assert f"saved step 7: 1.00 kB, blocked {record.blocked_s:.3f} s" in capsys.readouterr().out
    board = EventAccumulator(str(tmp_path / "board")).Reload()
    for key, value in record.metrics().items():
        assert [(point.step, point.value) for point in board.Scalars(key)] == [(7, pytest.approx(value))]


def test_an_async_save_is_blocked_only_inside_its_calls(tmp_path):
    timed = TimedSave(1, str(tmp_path / "1"), FastCkptConfig())
    for _ in range(2):
        with timed.blocking(), timed.blocking():
            time.sleep(0.02)
        time.sleep(0.05)
    timed.conclude()
    record = timed.record
    assert 0.04 <= record.blocked_s <= record.durable_s - 0.1


def test_a_save_inside_another_stops_the_others_clock(tmp_path):
    clock = Clock(FastCkptConfig())
    with clock.timing(1, str(tmp_path / "outer")) as outer, clock.timing(1, str(tmp_path / "inner")) as inner:
        time.sleep(0.1)
    assert inner.record.blocked_s >= 0.1 and outer.record.blocked_s <= outer.record.durable_s - 0.1


def test_a_failure_is_raised_and_logged_once(tmp_path, capsys):
    timed = TimedSave(3, str(tmp_path / "3"), FastCkptConfig())
    with pytest.raises(OSError, match="full"), timed.blocking(), timed.blocking():
        raise OSError(28, "full")
    (line,) = lines(tmp_path / LOG_NAME)
    assert (line["event"], line["step"]) == ("failure", 3) and "ENOSPC" in line["error"]
    assert "step 3 FAILED" in capsys.readouterr().err


@pytest.mark.parametrize("fail", [lambda: 1 / 0, sys.exit], ids=["error", "exit"])
def test_a_sink_that_raises_is_warned_of_once_and_keeps_getting_records(tmp_path, caplog, fail):
    seen = []

    def broken(record):
        seen.append(record.step)
        fail()

    add_sink(broken)
    for step in (1, 2, 3):
        report_save(tmp_path, step)
    assert len(lines(tmp_path / LOG_NAME)) == 3 and seen == [1, 2, 3]
    assert caplog.text.count("logging to the sink broken") == 1


def test_a_sink_that_hangs_holds_up_nothing_else(tmp_path, caplog):
    release, late, prompt = threading.Event(), [], []
    add_sink(lambda record: late.append(release.wait() and record.step))
    remove = add_sink(lambda record: prompt.append(record.step))
    for step in (1, 2, 3):
        report_save(tmp_path, step)
    remove()
    reporter.flush(0.3)
    assert (prompt, late) == ([1, 2, 3], [])
    assert caplog.text.count("does not finish") == 1
    release.set()
    report_save(tmp_path, 4)
    assert len(lines(tmp_path / LOG_NAME)) == 4 and (prompt, late) == ([1, 2, 3], [1, 2, 3, 4])


def test_a_sink_must_be_callable():
    with pytest.raises(TypeError, match="takes a SaveRecord"):
        add_sink("wandb")


def test_a_torn_last_line_does_not_swallow_the_next(tmp_path):
    (tmp_path / LOG_NAME).write_text('{"format": 1, "event": "sa')
    report_save(tmp_path, 5)
    reporter.flush()
    torn, whole = (tmp_path / LOG_NAME).read_text().splitlines()
    assert torn.endswith('"sa') and json.loads(whole)["step"] == 5


def test_the_log_goes_where_the_setting_says_and_warns_if_it_cannot(tmp_path, caplog):
    log = tmp_path / "new" / "saves.jsonl"
    reporter.report(save_record(tmp_path, 1), FastCkptConfig(log_file=log))
    assert len(lines(log)) == 1 and not (tmp_path / LOG_NAME).exists()
    reporter.report(save_record(tmp_path, 2), FastCkptConfig(log_file=tmp_path))
    reporter.flush()
    assert "JSON Lines log failed, training goes on: EISDIR" in caplog.text


def test_the_manual_lists_every_field(pytestconfig):
    manual = (pytestconfig.rootpath / "docs" / "settings.md").read_text()
    assert [field.name for field in dataclasses.fields(SaveRecord) if f"`{field.name}`" not in manual] == []
