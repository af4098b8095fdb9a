import dataclasses
import json
import statistics
import time
from html.parser import HTMLParser

import pytest
import torch
import torch.distributed as dist
import wandb
from megatron.core.dist_checkpointing import ShardedTensor

from megatron_plugin import FastCkptConfig, FastSaveStrategy, async_save_and_time, save_and_time
from megatron_plugin.cli import main
from megatron_plugin.timing.record import Alert, FailureRecord, LoadRecord, LocalSaveRecord
from megatron_plugin.timing.reporter import reporter
from megatron_plugin.timing.sinks import LOG_NAME
from megatron_plugin.timing.stopwatch import Stopwatch
from megatron_plugin.timing.timed_save import TimedSave
from tests.support.records import save_record
from tests.support.wandb_file import read_run


def line(event, time=0.0, attempt="a"):
    head = {"format": 1, "event": event.event, "time": time, "attempt": attempt}
    return json.dumps(head | dataclasses.asdict(event)) + "\n"


def saves(steps=(100, 200, 300), attempt="a", **figures):
    """Steps take one second each."""
    records = [save_record("run", step, **figures) for step in steps]
    return "".join(line(r, r.step + n * r.blocked_s + r.durable_s, attempt) for n, r in enumerate(records))


def local_saves(steps):
    records = [save_record("local", step, blocked_s=0.5, durable_s=3.0) for step in steps]
    return "".join(line(LocalSaveRecord.of(record, copies=1), record.step) for record in records)


def write(directory, text, encoding="utf-8"):
    directory.mkdir(exist_ok=True, parents=True)
    (directory / LOG_NAME).write_bytes(text.encode(encoding))
    return directory


@pytest.fixture
def report(capsys):
    def report(*arguments):
        capsys.readouterr()
        assert main(["report", *map(str, arguments), "--json"]) == 0
        return json.loads(capsys.readouterr().out)["runs"]

    return report


@pytest.fixture
def one_rank():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()
    wandb.teardown()


def test_the_figures_equal_the_wandb_rows_of_a_real_run(tmp_path, report, one_rank):
    strategy = FastSaveStrategy()
    with wandb.init(dir=tmp_path, settings=wandb.Settings(console="off", x_disable_stats=True)) as run:
        for step, save in enumerate([save_and_time, async_save_and_time, *[save_and_time] * 3], 1):
            run.log({"loss": 1 / step}, step=step)
            state = {"w": ShardedTensor.from_rank_offsets("w", torch.randn(500, 500))}
            result = save(state, tmp_path / "checkpoints" / f"iter_{step:07d}", step=step, strategy=strategy)
            if save is async_save_and_time:
                result.wait()
    reporter.flush()
    recorded = read_run(tmp_path)
    rows = recorded.rows("ckpt/blocked_s")
    (figures,) = report(tmp_path)

    assert figures["saves"] == len(rows) == recorded.summary["ckpt/total_saves"] == 5
    for name in ("blocked_s", "durable_s", "plan_s", "write_s", "commit_s", "bytes", "throughput_gb_s"):
        assert figures[f"median_{name}"] == statistics.median(row[f"ckpt/{name}"] for row in rows) > 0
    assert figures["first_blocked_s"] == rows[0]["ckpt/blocked_s"]
    assert figures["max_blocked_s"] == max(row["ckpt/blocked_s"] for row in rows)
    assert figures["total_blocked_s"] == pytest.approx(recorded.summary["ckpt/total_blocked_s"], rel=1e-12)
    assert figures["overhead_pct"] == pytest.approx(rows[-1]["ckpt/overhead_pct"], rel=1e-12)
    assert recorded.config["fast_ckpt"]["backend"] == figures["backend"] != "stock"


def test_runs_are_compared_with_the_stock_one(tmp_path, report, capsys):
    ours = write(tmp_path / "ours" / "checkpoints", saves())
    stock = write(tmp_path / "old" / "checkpoints", saves(backend="stock", blocked_s=9.0, durable_s=9.0))
    larger = write(tmp_path / "larger" / "checkpoints", saves(blocked_s=18.0, bytes=8000))
    first, _, third = (run["findings"][0] for run in report(ours, stock, larger))
    assert first == "The median save's stall is 4.5x shorter than in old."
    assert "2.0x longer than in old, but it writes 8.00 kB against 4.00 kB" in third
    assert main(["report", str(ours), str(stock)]) == 0
    assert "Blocked, median 2.000 s 9.000 s" in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(
    ("figures", "named"),
    [
        ({}, "writing to storage, with 1.600 s of the 2.000 s"),
        ({"stage_s": 1.5}, "copying the state to the writers"),
        ({"plan_s": 3.0, "blocked_s": 5.0}, "planning"),
        ({"commit_s": 3.0, "blocked_s": 5.0}, "committing"),
        ({"blocked_s": 9.0}, "outside the writer"),
        ({"asynchronous": True, "blocked_s": 0.6}, "copying the state, with 0.300 s"),
        ({"asynchronous": True, "wait_s": 1.4}, "waiting for the previous save"),
        ({"rank_skew": 3.0, "slowest_rank": 1}, "rank 1 on node0 was last in 3 of 3 saves"),
        ({"backend": "stock"}, "The stock writer"),
    ],
)
def test_the_bottleneck_is_named(tmp_path, report, figures, named):
    assert named in report(write(tmp_path, saves(**figures)))[0]["findings"][0]


def test_the_interval_follows_young_and_daly_unless_storage_is_slower(tmp_path, report):
    (run,) = report(write(tmp_path, saves(blocked_s=4.0, durable_s=4.0)), "--mtbf", "8h")
    assert (run["interval"]["seconds"], run["interval"]["steps"]) == (480, 480)  # sqrt(2 * 4 * 28800)
    assert "save every 8.0 min (about 480 steps)" in run["findings"][-1] and "1.7%" in run["findings"][-1]
    (run,) = report(write(tmp_path, saves(asynchronous=True, blocked_s=0.01, durable_s=90.0)), "--mtbf", "8h")
    assert run["interval"]["seconds"] == 90 and "as often as storage keeps up" in run["findings"][-1]


def test_restarts_and_torn_lines_are_counted(tmp_path, report):
    load = LoadRecord(step=200, path="p", load_s=5.0, load_bytes=1, load_throughput_gb_s=1.0)
    failure = FailureRecord(step=300, path="p", error="ENOSPC")
    first = saves([100, 200], overhead_pct=4.0) + line(failure, 300) + '{"format": 1, "eve\n'
    second = line(load, 9000, "b") + saves([9100], "b", overhead_pct=0.5) + '{"for\0\0'
    (run,) = report(write(tmp_path, first + second))
    assert run.items() >= {"saves": 3, "failures": 1, "restarts": 1, "loads": 1, "median_load_s": 5}.items()
    assert run["overhead_pct"] == pytest.approx(100 * 6 / (100 + 400)) and run["median_step_s"] == 1
    assert [warning[:6] for warning in run["warnings"]] == ["the sa", "Line 4", "Line 7"]


def test_the_tiers_are_shown_apart_and_summed(tmp_path, report, capsys):
    load = LoadRecord(step=250, path="p", load_s=5.0, load_bytes=1, load_throughput_gb_s=1.0)
    load = dataclasses.replace(load, tier="local", load_steps_spared=50)
    log = saves([100, 200], overhead_pct=3.0) + local_saves([50, 120, 140, 160, 250]) + line(load, 900, "b")
    (run,) = report(write(tmp_path, log))
    shared = {"saves": 2, "median_blocked_s": 2, "total_blocked_s": 4, "loads": 0}
    local = {"local_saves": 5, "median_local_replicated_s": 3, "total_local_blocked_s": 2.5, "local_loads": 1}
    assert run.items() >= (shared | local | {"both_tiers_blocked_s": 6.5, "total_steps_spared": 50}).items()
    # By the last shared save, 4 s and 2 s had been 3% of the time.
    assert (run["overhead_pct"], run["both_tiers_overhead_pct"]) == pytest.approx((2, 3))
    assert run["median_step_s"] == (100 - 1.5) / 100 and not run["warnings"]
    assert main(["report", str(tmp_path)]) == 0
    assert "Both tiers blocked, in all 6.500 s" in " ".join(capsys.readouterr().out.split())


def test_the_logged_share_of_wall_time_is_split_between_the_tiers(tmp_path, report, one_rank, monkeypatch):
    monkeypatch.setattr(Stopwatch, "_blocked_so_far_s", 0.0)
    for step, copies in enumerate([1, None]):
        timed = TimedSave(step, str(tmp_path / f"iter_{step:07d}"), FastCkptConfig())
        timed.local_copies = copies
        with timed.blocking():
            time.sleep(0.01)
        timed.conclude()
    record = timed.record
    reporter.flush()
    (run,) = report(tmp_path)
    local_s = run["total_local_blocked_s"]
    assert Stopwatch._blocked_so_far_s == pytest.approx(record.blocked_s + local_s)
    assert run["overhead_pct"] < run["both_tiers_overhead_pct"] == pytest.approx(record.overhead_pct)


def test_a_log_of_local_saves_alone_is_reported_and_plotted(tmp_path, report):
    page = tmp_path / "page.html"
    (run,) = report(write(tmp_path, local_saves([2, 4])), "--mtbf", "1h", "--html", page)
    assert (run["saves"], run["local_saves"], run["both_tiers_blocked_s"]) == (0, 2, 1)
    assert run["findings"][0] == "No shared save was committed." and Page(page).tags.count("svg") == 2


def test_a_log_that_names_no_tier_is_all_shared(tmp_path, report):
    log = saves() + line(LoadRecord(step=1, path="p", load_s=5.0, load_bytes=1, load_throughput_gb_s=1.0))
    older = log.replace(', "tier": "shared"', "").replace(', "load_steps_spared": 0', "")
    assert "tier" not in older and "spared" not in older
    (run,) = report(write(tmp_path, older))
    assert [run] == report(write(tmp_path, log)) and (run["saves"], run["loads"]) == (3, 1)
    assert not [key for key in run if "local" in key or "tier" in key]


def test_a_restart_with_another_writer_is_a_run_of_its_own(tmp_path, report):
    log = saves(backend="stock", blocked_s=6.0) + saves([400, 500], "b")
    stock, ours = report(write(tmp_path / "job", log))
    assert (stock["name"], stock["saves"], ours["saves"]) == ("job (stock, sync)", 3, 2)
    assert "3.0x shorter" in ours["findings"][0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_that_went_through_an_editor_reads_the_same(tmp_path, report, encoding):
    expected = report(write(tmp_path, saves()))
    assert report(write(tmp_path, saves().replace("\n", "\r\n\r\n"), encoding)) == expected


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"blocked_s": 2.0', '"blocked_s": NaN', "its blocked_s is nan"),
        ('"blocked_s": 2.0', '"blocked_s": "2,0"', "its blocked_s is '2,0'"),
        ('"blocked_s": 2.0', '"blocked_s": -2', "its blocked_s is -2"),
        ('"blocked_s": 2.0,', "", "it has no blocked_s"),
        ('"format": 1', '"format": 2', "it is in format 2"),
        ('"save"', '"nap"', "'nap' is unknown"),
    ],
)
def test_a_bad_line_is_named_and_counts_for_nothing(tmp_path, report, capsys, old, new, cause):
    (run,) = report(write(tmp_path, saves().replace(old, new, 1)))
    assert run["saves"] == 2 and cause in run["warnings"][0]
    assert main(["report", str(tmp_path), "--json"]) == 0 and cause in capsys.readouterr().err
    assert main(["report", str(write(tmp_path, saves().replace(old, new)))]) == 2
    assert cause in capsys.readouterr().err


def test_wrong_arguments_are_explained(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2 and f"no {LOG_NAME}" in capsys.readouterr().err
    logs = [str(write(tmp_path / name, saves()) / LOG_NAME) for name in "ab"]
    assert main(["report", str(tmp_path)]) == 2 and "several logs" in capsys.readouterr().err
    assert main(["report", "--html", *logs]) == 2 and ".html file" in capsys.readouterr().err
    with pytest.raises(SystemExit, match="2"):
        main(["report", logs[0], "--mtbf", "often"])
    assert "'often': expected a positive duration" in capsys.readouterr().err


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = [], set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.attributes |= {name for name, _ in attributes}

    def handle_data(self, data):
        self.text += data


def test_the_page_is_self_contained_and_text_from_the_log_stays_text(tmp_path, capsys):
    text = '"><script src=x>[/b]'
    log = saves(backend=text, slowest_host=text, rank_skew=2.0) + line(Alert(text, "\x1b[2J\ud800"))
    page = tmp_path / "page.html"
    assert main(["report", str(write(tmp_path / "<img src=x>", log)), "--html", str(page)]) == 0
    parsed, terminal = Page(page), capsys.readouterr().out
    assert parsed.tags.count("svg") == 4 and parsed.tags.count("circle") == 9
    assert not {"script", "img", "link"} & set(parsed.tags) and not {"src", "href"} & parsed.attributes
    for shown in (parsed.text, terminal):
        assert shown.count(text) == 3 and "<img src=x>" in shown and r"\x1b[2J" in shown


@pytest.mark.parametrize(
    "log",
    [
        saves([0]),
        saves(blocked_s=0, overhead_pct=0, throughput_gb_s=0),
        line(FailureRecord(step=1, path="", error="")),
    ],
    ids=["one-save", "zeros", "no-save"],
)
def test_a_meagre_log_still_makes_a_page(tmp_path, log):
    page = tmp_path / "page.html"
    assert main(["report", str(write(tmp_path, log)), "--mtbf", "1h", "--html", str(page)]) == 0
    assert "Failed saves" in Page(page).text
