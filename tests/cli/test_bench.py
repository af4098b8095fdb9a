"""The benchmark runs, checks its own output and cleans up. Its speed is not judged here."""

import json
import os

import pytest

from megatron_plugin.cli import main
from megatron_plugin.cli.bench import apis, workloads
from megatron_plugin.engine.blocks import Copier

TINY = ["--states", "none", "--size", "1 MB", "--shards", "6", "--repeats", "1"]


def test_the_standard_states_have_their_documented_sizes():
    sizes = [(len(w), round(workloads.total_bytes(w) / 1e9, 2)) for w in (workloads.dense(), workloads.moe())]
    assert sizes == [(484, 2.35), (10_240, 0.34)]


def test_two_ranks_give_every_ratio_as_json(tmp_path, capfd):
    assert main(["bench", str(tmp_path), *TINY, "--ranks", "2", "--json"]) == 0
    state = json.loads(capfd.readouterr().out)["states"]["custom"]
    rows = {(row["group"], row["name"]): row for row in state["rows"]}
    assert all(row["first"]["seconds"] > 0 and row["later"]["seconds"] > 0 for row in rows.values())
    assert rows["save", "ours"]["checked"] and rows["async", "ours"]["checked"]
    ours, stock = (rows["save", name]["later"]["seconds"] for name in ("ours", "stock"))
    assert state["ratios"]["save_vs_stock"] == stock / ours
    assert {"stall_over_one_copy", "cold_load_vs_stock", "save_over_device_limit"} < set(state["ratios"])
    assert rows["local", "ours, replicated async save"]["checked"]
    assert {"local_stall_over_async", "local_copy_over_bare_tcp"} < set(state["ratios"])
    assert os.listdir(tmp_path) == []


def test_without_megatron_it_compares_plain_dcp(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(apis, "is_installed", lambda module: False)
    assert main(["bench", str(tmp_path), *TINY, "--parts", "save,local,load"]) == 0
    output = capsys.readouterr().out
    assert "dcp.save with FastWriter" in output and "times as fast as stock" in output
    assert "over a bare TCP copy" in output


@pytest.mark.parametrize("part", ["save", "local"])
def test_wrong_output_fails_the_run(tmp_path, capsys, monkeypatch, part):
    pairs = Copier.pairs

    def wrong(*arguments):
        targets, sources = pairs(*arguments)
        return targets, [-source if source.is_floating_point() else source for source in sources]

    monkeypatch.setattr(Copier, "pairs", wrong)
    assert main(["bench", str(tmp_path), *TINY, "--parts", part]) == 2
    assert "gave wrong values" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--size", "900TB", "--shards", "9"], "free; this needs"),
        (["--shards", "3"], "needs --size"),
        (["--device", "cuda", "--ranks", "99"], "one GPU per rank"),
    ],
)
def test_an_impossible_request_is_refused_up_front(tmp_path, capsys, options, cause):
    assert main(["bench", str(tmp_path), *options]) == 2
    assert cause in capsys.readouterr().err
