"""`check_resume=on` under the public `Run`, and the comparisons that it is made of."""

import logging
import random

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

from megatron_plugin import FastCkptConfig, Run
from megatron_plugin.cli.report.log import read_log
from megatron_plugin.distributed.ranks import Ranks
from megatron_plugin.engine.device import Device
from megatron_plugin.engine.resources import IoResources
from megatron_plugin.resume_check import checksums, shards
from megatron_plugin.resume_check.files import TorchFilePart
from megatron_plugin.resume_check.findings import Findings, Problem
from megatron_plugin.resume_check.parts import Load
from megatron_plugin.timing.reporter import reporter
from tests.run.loops import logged
from tests.support.ranks import on_ranks


def trained(steps):
    torch.manual_seed(steps)
    model = torch.nn.Sequential(torch.nn.Linear(8, 16), torch.nn.Linear(16, 2))
    adam = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.ExponentialLR(adam, 0.5)
    for _ in range(steps):
        model(torch.randn(3, 8)).sum().backward()
        adam.step()
        schedule.step()
    return {"model": model, "optimizer": adam, "schedule": schedule}


def save(directory, state):
    with Run(directory) as run, run.step(3) as step:
        step.save(state)


def resume(directory, state, after=lambda: None, check_resume="on"):
    def load(checkpoint):
        checkpoint.load(state)
        after()

    with Run(directory, check_resume=check_resume) as run:
        assert run.resume(load) == 3
    reporter.flush()


def outcome(directory):
    (check,) = logged(directory, "resume_check")
    return check, " ".join(alert["text"] for alert in logged(directory, "alert"))


def test_a_sound_resume_gives_one_line(tmp_path, capsys):
    save(tmp_path, trained(3))
    resume(tmp_path, trained(0))
    check, alert = outcome(tmp_path)
    # Each of four parameters has its values, two moments and a step.
    assert (check["tensors"], check["resume_mismatches"], check["bytes_read"], alert) == (16, 0, 0, "")
    assert capsys.readouterr().out.count("all 16 tensors and") == 1
    assert not read_log(tmp_path).notes


def test_with_the_setting_off_the_state_is_asked_for_only_by_the_load(tmp_path):
    class Counted(torch.nn.Linear):
        calls = 0

        def state_dict(self, *args, **kwargs):
            self.calls += 1
            return super().state_dict(*args, **kwargs)

    save(tmp_path, {"model": Counted(2, 2)})
    resume(tmp_path, {"model": (ours := Counted(2, 2))}, check_resume="off")
    dcp.load({"model": (stocks := Counted(2, 2))}, checkpoint_id=tmp_path / "step-3/state")
    assert ours.calls == stocks.calls and not logged(tmp_path, "resume_check")


@pytest.mark.parametrize(
    ("fault", "count", "words"),
    [
        (lambda s: s["model"][1].bias.data[0].add_(1e-6), 1, "Different values: model.1.bias."),
        (
            lambda s: s["optimizer"].state.clear(),
            12,
            "Missing from the trainer's state: optimizer.state.*.exp_avg (4 of",
        ),
        (lambda s: setattr(s["schedule"], "last_epoch", 0), 1, "schedule.last_epoch (is 0, was 3)"),
        (
            lambda s: s["model"][0].bfloat16(),
            2,
            "model.0.bias (is torch.bfloat16 [16], was torch.float32 [16])",
        ),
    ],
    ids=["weight", "optimizer", "schedule", "dtype"],
)
def test_what_is_lost_after_the_load_is_named(tmp_path, fault, count, words):
    save(tmp_path, trained(3))
    resume(tmp_path, state := trained(0), lambda: fault(state))
    check, alert = outcome(tmp_path)
    assert check["resume_mismatches"] == count and words in alert


def test_thousands_of_mismatches_make_a_few_lines(tmp_path):
    def experts():
        return {
            f"layer{n // 100}.expert{n % 100}.fc{m}_weight": torch.rand(2)
            for n in range(1000)
            for m in (1, 2)
        }

    save(tmp_path, experts())
    resume(tmp_path, state := experts(), lambda: torch._foreach_zero_(list(state.values())))
    check, alert = outcome(tmp_path)
    assert check["resume_mismatches"] == 2000 and len(alert) < 400
    assert "layer*.expert*.fc1_weight (1000 of them, such as layer0.expert0.fc1_weight)" in alert


def unusual(seed):
    torch.manual_seed(seed)
    return {
        "transposed": torch.randn(50, 50).t(),
        "plain": torch.randn(50, 50),
        "scalar": torch.randn(()),
        "empty": torch.zeros(0, 3),
        "nan": torch.full((3,), torch.nan),
        "flags": torch.randn(7) > 0,
    }


@pytest.mark.parametrize("writer", ["ours", "ours to a device", "stock", "stock without CRCs"])
def test_any_layout_is_compared_by_its_values(tmp_path, monkeypatch, writer):
    monkeypatch.setattr(checksums, "_PIECE_BYTES", 1024)
    if writer.startswith("ours"):
        save(tmp_path, unusual(1))
    else:
        torch.serialization.set_crc32_options(writer == "stock")
        try:
            dcp.save(unusual(1), checkpoint_id=tmp_path / "step-3")
        finally:
            torch.serialization.set_crc32_options(True)
    if writer == "ours to a device":
        monkeypatch.setattr(Device, "is_host", lambda *_: False)
    resume(tmp_path, state := unusual(2), lambda: state["plain"][49, 48].neg_())
    check, alert = outcome(tmp_path)
    assert (check["tensors"], check["resume_mismatches"]) == (6, 1) and "Different values: plain." in alert


def test_the_check_changes_no_random_stream_and_no_storage(tmp_path):
    class Draws(torch.nn.Linear):
        def state_dict(self, *args, **kwargs):
            random.random(), np.random.rand(), torch.rand(1)
            return super().state_dict(*args, **kwargs)

    def draw():
        return random.random(), np.random.rand(), torch.rand(1).item()

    def seed():
        random.seed(1), np.random.seed(1), torch.manual_seed(1)

    save(tmp_path, {"model": Draws(2, 2)})
    resume(tmp_path, {"model": (model := Draws(2, 2))}, seed)
    after_the_check = draw()
    seed()
    assert after_the_check == draw() and outcome(tmp_path)[0]["tensors"] == 2
    model.weight.untyped_storage().resize_(0)  # FSDP does this.


def test_the_check_draws_nothing_before_the_load_and_starts_no_data_loader(tmp_path):
    class Loader(torch.utils.data.DataLoader):
        times_asked = 0

        def state_dict(self):
            self.times_asked += 1
            return {"seen": torch.ones(1)}

        def load_state_dict(self, state):
            pass

    class Draws(torch.nn.Linear):
        def state_dict(self, *args, **kwargs):
            random.random()
            return super().state_dict(*args, **kwargs)

    save(tmp_path, state := {"model": Draws(2, 2), "loader": Loader([1])})
    random.seed(1)
    resume(tmp_path, state)
    after_the_load = random.random()
    random.seed(1)
    assert after_the_load == [random.random(), random.random()][1]  # The load itself asks once.
    assert state["loader"].times_asked == 2 and outcome(tmp_path)[0]["resume_mismatches"] == 0


def sharded(axis, scale=1.0):
    whole = torch.arange(6000.0).view(60, 100) * scale
    mesh = init_device_mesh("cpu", (2,))
    return {name: distribute_tensor(whole + number, mesh, [Shard(axis)]) for number, name in enumerate("abc")}


def reshard(rank, root):
    shards._SCRATCH_BYTES = 5000
    save(root, sharded(0))
    resume(root, sharded(1, 0.0))
    resume(root, state := sharded(1, 0.0), lambda: rank and state["b"].to_local()[59, 49].zero_())


def test_after_resharding_the_values_are_read_and_compared(tmp_path):
    on_ranks(reshard, 2, tmp_path)
    resume(tmp_path, whole := {name: torch.zeros(60, 100) for name in "abc"}, lambda: whole["c"][30].zero_())
    sound, faulty, joined = logged(tmp_path, "resume_check")
    assert [check["resume_mismatches"] for check in (sound, faulty, joined)] == [0, 1, 1]
    assert sound["bytes_read"] > 0 == joined["bytes_read"], "a larger shard holds whole stored ones"
    first, second = (alert["text"] for alert in logged(tmp_path, "alert"))
    assert "Different values: b (on rank 1)." in first and "Different values: c." in second


def fail_on_one_rank(rank, root):
    def refuse():
        raise RuntimeError("no state today")

    warnings = []
    handler = logging.Handler()
    handler.emit = lambda record: warnings.append(record.getMessage())
    logging.getLogger("megatron_plugin").addHandler(handler)
    save(root, trained(3))
    resume(root, state := trained(0), lambda: rank and setattr(state["model"], "state_dict", refuse))
    resume(root, state := trained(0), lambda: rank and state["optimizer"].state.clear())
    return warnings


def test_a_failure_on_one_rank_is_one_warning_and_a_replicas_loss_is_found(tmp_path):
    (warning,), others = on_ranks(fail_on_one_rank, 2, tmp_path)
    assert "could not be checked" in warning and "rank 1" in warning and "no state today" in warning
    check, alert = outcome(tmp_path)
    assert not others and check["resume_mismatches"] == 12 and "on rank 1" in alert


def test_a_torch_file_is_read_only_where_its_crcs_cannot_tell(tmp_path):
    flat, square = torch.arange(100.0), torch.arange(36.0).view(6, 6)
    state = {
        "whole": torch.ones(1000),
        "views": [flat[:40], flat[48:90]],
        "transposed": square.t(),
        "step": 3,
    }
    torch.save(state, path := str(tmp_path / "state.pt"))
    load = Load(3, path, Ranks(), IoResources(FastCkptConfig()), True, "", {}, None)
    TorchFilePart(path, state).compare(load, sound := Findings())
    assert not sound.problems and sound.bytes_read == square.nbytes
    flat[89] = square[1, 2] = state["whole"][0] = state["step"] = 0
    TorchFilePart(path, state).compare(load, faulty := Findings())
    assert faulty.problems == dict.fromkeys(["views.1", "transposed", "whole"], (Problem.DIFFERS, "")) | {
        "step": (Problem.DIFFERS, "is 0, was 3")
    }
