"""What a release wrote, and what programs were written against, in a directory named for its commit.

write.py makes the files and says what each holds, and surface.py lists the names. d3bf2a7's Megatron run
has no abandoned step. The run in a bucket is tested in tests/cloud, and Bridge's names in tests/nemo_plugin.
"""

import contextlib
import hashlib
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml

from megatron_plugin import FastCkptConfig, FastReader
from megatron_plugin.config import values
from tests.nemo_plugin.faults import flip_weight
from tests.nemo_plugin.runs import Runner
from tests.released.jobs import D3BF2A7, R22FCC50, RELEASES, SMALL, unpack, with_local_tier
from tests.support.commands import report, stock_tensors
from tests.support.faults import assert_our_writer_ran, data_files
from tests.support.pretrain import TEXT_TRACKER, Pretrain, json_lines, megatron_release
from tests.support.tensors import assert_same_bits, blank_like

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

RESUME_WITH_DCP = """
import torch, torch.distributed.checkpoint as dcp
state = {"model": {"weight": torch.zeros(3, 4), "bias": torch.zeros(3).bfloat16()}, "step": 0}
dcp.load(state, checkpoint_id="step-10")
for step in (state["step"] + 10, state["step"] + 20):
    dcp.save(state | {"step": step}, checkpoint_id=f"step-{step}")
"""


def commit_of(value):
    return getattr(value, "name", None)


@pytest.fixture(params=RELEASES, ids=commit_of)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def pretrain():
    assert megatron_release() >= (0, 21), "older releases can't read what 0.21 wrote"
    with contextlib.closing(Pretrain()) as pretrain:
        yield pretrain


@pytest.fixture(scope="module")
def nemo():
    with contextlib.closing(Runner("tests.nemo_plugin.nemo3_jobs")) as nemo:
        yield nemo


def statuses(checkpoints):
    return [found["status"] for found in report("verify", checkpoints)["checkpoints"]]


def reported_saves(checkpoints):
    return sum(found["saves"] for found in report("report", checkpoints)["runs"])


def place_local_steps(home):
    """Names each node's root for this user and for the run's new path, as 22fcc50 would have."""
    run = (home / "checkpoints").resolve()
    mount = next(path for path in (run, *run.parents) if path.is_mount())
    name = f"fast-ckpt-{os.getuid()}-{hashlib.sha256(bytes(run)).hexdigest()[:16]}"
    roots = [root.rename(root.with_name(name)) for root in list(home.glob("disks/*/fast-ckpt-*"))]
    for root in roots:
        token, _, _ = json.loads((root / "owner").read_text())
        (root / "owner").write_text(json.dumps([token, str(run), str(mount)]))
    return roots


@pytest.mark.nemo3
def test_its_names_flags_variables_and_metrics_are_still_there(release):
    from tests.released.surface import assert_still_there, definitions

    released = json.loads((release / "surface.json").read_text())
    for kind, now in definitions().items():
        assert set(released.pop(kind)) <= set(now)
    assert_still_there(released)


@pytest.mark.parametrize("name", ["tuned.yaml", "tuned.json"])
def test_its_config_files_give_the_same_settings(release, name, monkeypatch):
    monkeypatch.setenv("FAST_CKPT_CONFIG", str(release / name))
    written, config = yaml.safe_load((release / name).read_text()), FastCkptConfig()
    assert set(written.values()) != {"auto"}
    for key, value in written.items():
        if value != "auto":
            assert getattr(config, key) == (values.size(value) if key == "block_size" else value)


@pytest.mark.parametrize(
    ("release", "run", "kept", "saves"),
    [
        *[(D3BF2A7, "megatron", 3, 3), (D3BF2A7, "nemo3", 3, 6)],
        *[(R22FCC50, "megatron", 4, 4), (R22FCC50, "nemo3", 3, 6)],
        *[(R22FCC50, "dcp", 2, 2), (R22FCC50, "local", 1, 1)],
    ],
    ids=commit_of,
)
def test_its_runs_verify_and_report(release, run, kept, saves, tmp_path):
    checkpoints = unpack(release, run, tmp_path)
    assert statuses(checkpoints) == ["whole"] * kept
    assert reported_saves(checkpoints) == saves


def test_our_reader_gives_what_stock_reads_from_its_megatron_checkpoint(release, tmp_path):
    checkpoint = unpack(release, "megatron", tmp_path) / "iter_0000006"
    expected = stock_tensors(checkpoint)
    dcp.load(state := blank_like(expected), storage_reader=FastReader(checkpoint), no_dist=True)
    assert_same_bits(state, expected)


def test_its_dcp_run_resumes_under_the_switch_and_a_step_is_replaced(tmp_path):
    run = unpack(R22FCC50, "dcp", tmp_path)
    old_files = data_files(run / "step-20")
    command, variables = [sys.executable, "-c", RESUME_WITH_DCP], os.environ | {"FAST_CKPT": "1"}
    job = subprocess.run(command, cwd=run, env=variables, capture_output=True, text=True)
    assert job.returncode == 0 and "fast-ckpt: loaded step 10" in job.stdout, job.stdout + job.stderr
    expected = {
        "model.weight": torch.arange(12.0).view(3, 4) * 10,
        "model.bias": torch.full((3,), 10).bfloat16(),
    }
    for name in ("step-20", "step-30"):
        assert_our_writer_ran(run / name)
        assert_same_bits(stock_tensors(run / name), expected)
    assert not set(old_files) & set(data_files(run / "step-20"))
    assert statuses(run) == ["whole"] * 3 and reported_saves(run) == 4


@pytest.mark.training
@pytest.mark.parametrize(("release", "abandoned"), [(D3BF2A7, []), (R22FCC50, [5])], ids=commit_of)
def test_its_megatron_run_falls_back_goes_on_and_is_pruned(pretrain, release, abandoned, tmp_path):
    """Only the lineage says that 6 continues 4, and not 5."""
    checkpoints = unpack(release, "megatron", tmp_path)
    expected = pretrain.resume_with_stock(checkpoints, tmp_path / "stock", 4, SMALL).losses
    flip_weight(checkpoints / "iter_0000006", "word_embeddings")
    run = pretrain(tmp_path, f"{SMALL} --fast-ckpt --fast-ckpt-keep 3").succeeded()
    assert run.losses == expected and list(expected) == [5, 6, 7]
    assert run.steps_on_disk == [4, *abandoned, 6, 7]
    assert statuses(checkpoints) == ["whole"] * len(run.steps_on_disk)


@pytest.mark.training
def test_its_local_step_outlives_another_job_and_is_resumed_from_the_nodes(pretrain, tmp_path):
    checkpoints = unpack(R22FCC50, "local", tmp_path)
    first, _ = place_local_steps(tmp_path)
    shutil.copytree(first / "iter_0000005", tmp_path / "gathered/iter_0000005")
    (tmp_path / "gathered" / TEXT_TRACKER).write_text("5")
    expected = pretrain.resume_with_stock(tmp_path / "gathered", tmp_path / "stock", 5, SMALL).losses
    local_keys = {key for key in json_lines(checkpoints / "fast_ckpt_log.jsonl")[0] if "local_" in key}

    arguments, nodes = with_local_tier(tmp_path)
    pretrain(tmp_path / "another", f"{arguments} --train-iters 2", nodes=nodes).succeeded()
    run = pretrain(tmp_path, f"{arguments} --save-interval 7", nodes=nodes).succeeded()
    assert run.losses == expected and list(expected) == [6, 7]
    (load,) = run.log("load")
    assert (load["step"], load["tier"], load["load_steps_spared"]) == (5, "local", 2)
    assert not run.wandb.alerts and run.steps_on_disk == [3, 7]
    assert local_keys and all(run.wandb.rows(f"ckpt/{key}") for key in local_keys)


@pytest.mark.nemo3
def test_its_nemo_run_falls_back(nemo, release, tmp_path):
    flip_weight(next(unpack(release, "nemo3", tmp_path).glob("*-last.ckpt")))
    assert nemo(tmp_path, steps=6).succeeded().seen[0]["first_step"] == 4
