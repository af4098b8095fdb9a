import argparse
import collections
import errno
import io
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors import SafetensorError, safe_open
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from megatron_plugin.format.pickle_graph import without_entries
from megatron_plugin.format.trackers import STATE_TRACKER, TEXT_TRACKER
from megatron_plugin.format.training_state import training_group
from megatron_plugin.integrity.block_threads import BLOCK_BYTES
from tests.support import faults
from tests.support.commands import (
    WRITERS,
    command,
    files_in,
    report,
    safetensors_in,
    save,
    stock_keys,
    stock_tensors,
)
from tests.support.tensors import assert_same_bits, awkward_tensors, random_bits

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
STOCK_CHECKPOINTS = sorted((Path(__file__).parents[1] / "strategies" / "stock_checkpoints").iterdir())
FORMS = {"copy": [], "weights": ["--weights-only"], "safetensors": ["--format=safetensors"]}
CUTS = {"large": [[1], [], [300]], "whole": [[100], [7, 150]]}
MOMENT = torch.full((333,), 1234.5)


@pytest.fixture(scope="module")
def weights():
    return awkward_tensors() | {"large": random_bits((3, 700, 601), torch.float32)}


@pytest.fixture(scope="module", params=WRITERS)
def source(request, weights, tmp_path_factory):
    state = {
        "optimizer": {"state": {"m": MOMENT}, "lr": 1},
        **weights,
        "optim": {"v": MOMENT},
        "nested": {"n": 3},
    }
    return save(tmp_path_factory.mktemp("source"), state, request.param, CUTS)


def simple(directory, value=1.0, size=3000):
    return save(directory, {"w": torch.full((size,), value)})


def read(directory, form):
    return safetensors_in(directory) if form == "safetensors" else stock_tensors(directory)


@pytest.mark.parametrize("backend", ["direct", "buffered"])
def test_a_copy_has_the_same_bytes(source, tmp_path, monkeypatch, backend):
    monkeypatch.setenv("FAST_CKPT_BACKEND", backend)
    document = report("export", source, tmp_path / "new/copy")
    assert files_in(tmp_path / "new/copy") == files_in(source)
    assert document["bytes"] == sum(map(len, files_in(source).values()))


def test_weights_only_keeps_no_byte_of_the_optimizer(source, weights, tmp_path):
    out = tmp_path / "out"
    assert report("export", source, out, "--weights-only")["left_out"] == [
        "optim",
        "optimizer",
    ]
    assert_same_bits(stock_tensors(out), weights)
    assert stock_keys(out) == {*weights, "nested.n"}
    assert MOMENT[:4].numpy().tobytes() not in b"".join(files_in(out).values())
    command("verify", out)
    command("diff", source, out, "--weights-only")
    dcp_to_torch_save(out, tmp_path / "whole.pt")
    assert torch.load(tmp_path / "whole.pt")["nested"] == {"n": 3}


@pytest.mark.parametrize("writer", WRITERS)
def test_safetensors_holds_whole_tensors(weights, tmp_path, writer):
    storable = {key: tensor for key, tensor in weights.items() if tensor.dtype != torch.complex128}
    source = save(tmp_path / "source", storable | {"optimizer": {"m": MOMENT}, "epoch": 3}, writer, CUTS)
    text = command("export", source, tmp_path / "one", "--format=safetensors")
    assert_same_bits(safetensors_in(tmp_path / "one"), storable | {"optimizer.m": MOMENT})
    assert "1 pickled object(s) are left out" in text and len(os.listdir(tmp_path / "one")) == 2

    command(
        "export", source, tmp_path / "many", "--format=safetensors", "--weights-only", "--max-file-size=1MB"
    )
    assert_same_bits(safetensors_in(tmp_path / "many"), storable)
    assert sorted(path.stat().st_size > 1_010_000 for path in (tmp_path / "many").iterdir())[-2:] == [
        False,
        True,
    ]


def test_a_dtype_that_safetensors_lacks_is_refused(source, tmp_path):
    assert "can't hold torch.complex128" in command(
        "export", source, tmp_path / "x", *FORMS["safetensors"], status=2
    )
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("stock", STOCK_CHECKPOINTS, ids=lambda path: path.name)
def test_what_each_megatron_writes_is_exported(stock, tmp_path):
    for form, options in FORMS.items():
        command("export", stock, tmp_path / form, *options)
    assert files_in(tmp_path / "copy") == files_in(stock)
    command("verify", "--finite", tmp_path / "weights")
    assert_same_bits(safetensors_in(tmp_path / "safetensors"), stock_tensors(tmp_path / "weights"))
    assert torch.equal(stock_tensors(tmp_path / "weights")["transposed"], torch.arange(24.0).view(4, 6).t())


@pytest.mark.parametrize(
    ("key", "group"),
    [
        ("optimizer.state.exp_avg.decoder.layers.mlp.linear_fc1.weight", "optimizer"),
        ("chained_1.optimizer.distributed.dp_group_idx_0.optimizer/shard_0_1", "chained_1.optimizer"),
        ("rng_state/shard_0.1_1.2", "rng_state"),
        ("rerun_state_machine_state/shard_1_2", "rerun_state_machine_state"),
        ("optimizer_0.state.layer.weight.exp_avg", "optimizer_0"),
        ("lr_scheduler.last_epoch", "lr_scheduler"),
        ("app.optim.state.net.weight.step", "app.optim"),
        ("decoder.layers.mlp.linear_fc1._extra_state/shard_0_2", None),
        ("optimizer_head.weight", None),
        ("model.optimizer.weight", None),
        ("state_dict.encoder.state.weight", None),
    ],
)
def test_training_state_is_told_from_weights(key, group):
    assert training_group(key) == group


class MakesDirectory:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("in_list", [False, True])
def test_entries_leave_a_pickle_without_running_it(tmp_path, protocol, in_list):
    shared, tensor, circle = ["first made in the optimizer"], torch.arange(5.0), []
    circle.append(circle)
    kept = {
        "args": argparse.Namespace(
            shared=shared, dtype=torch.bfloat16, sets={1, 2}, raw=b"\xff", big=1 << 70
        ),
        "rest": collections.OrderedDict(view=tensor[2:], again=shared, circle=circle, many=list(range(2500))),
        "code": MakesDirectory(tmp_path / "ran"),
    }
    state = {
        "optimizer": [argparse.Namespace(), shared, MOMENT, tensor, "secret"],
        **kept,
        "rng_state": MOMENT,
    }
    torch.save([state] if in_list else state, file := io.BytesIO(), pickle_protocol=protocol)
    content, removed = without_entries(file.getvalue(), lambda key: bool(training_group(key)))
    assert removed == ["optimizer", "rng_state"] and not (tmp_path / "ran").exists()
    assert b"secret" not in content and MOMENT[:4].numpy().tobytes() not in content

    found = torch.load(io.BytesIO(content), weights_only=False)
    found = found[0] if in_list else found
    assert list(found) == list(kept) and found["args"] == kept["args"] and (tmp_path / "ran").exists()
    rest = found["rest"]
    assert rest["again"] is found["args"].shared and rest["circle"][0] is rest["circle"]
    assert rest["many"] == list(range(2500)) and torch.equal(rest["view"], tensor[2:])


def test_a_megatron_run_becomes_a_run_with_its_other_files(tmp_path):
    run, out = tmp_path / "run", tmp_path / "out"
    for step in (10, 20):
        checkpoint = simple(run / f"iter_{step:07d}", step)
        torch.save({"step": torch.tensor(step)}, checkpoint / "train_state.pt")
    (run / TEXT_TRACKER).write_text("20")
    (checkpoint / "tokenizer").mkdir()
    (checkpoint / "tokenizer/large.model").write_bytes(os.urandom(BLOCK_BYTES + 5))
    (checkpoint / "tokenizer/empty").touch()
    (checkpoint / "integrity.json").write_text("{}")
    expected = files_in(checkpoint)
    (checkpoint / "tokenizer/loop").symlink_to(checkpoint)
    command("export", run, out)
    assert files_in(out / "iter_0000020") == expected
    assert report("verify", out)["trackers"] == dict.fromkeys((STATE_TRACKER, TEXT_TRACKER), "iter_0000020")
    assert "integrity.json is left out" in command("export", run, out, "--overwrite")
    assert not (out / "iter_0000020/integrity.json").exists()

    (run / "iter_0000010/train_state.pt").unlink()
    command("export", run / "iter_0000010", out, "--overwrite")
    assert report("verify", out)["trackers"] == {TEXT_TRACKER: "iter_0000010"}
    command("export", run / "iter_0000010", tmp_path / "other/iter_0000010")
    assert files_in(tmp_path / "other").keys() == {
        f"iter_0000010/{name}" for name in files_in(run / "iter_0000010")
    }


@pytest.mark.parametrize("linked", ["directory", "file"])
def test_a_file_that_source_and_destination_share_is_left_alone(tmp_path, linked):
    source, out, content = (
        simple(tmp_path / "source", 2.0),
        simple(tmp_path / "out"),
        os.urandom(BLOCK_BYTES + 5),
    )
    (out / "tokenizer").mkdir()
    (out / "tokenizer/model").write_bytes(content)
    if linked == "directory":
        (source / "tokenizer").symlink_to(out / "tokenizer")
    else:
        (source / "tokenizer").mkdir()
        (source / "tokenizer/model").symlink_to(out / "tokenizer/model")
    command("export", source, out, "--overwrite")
    assert (source / "tokenizer/model").read_bytes() == content and stock_tensors(out)["w"][0] == 2


def test_no_link_lets_an_export_harm_other_files(tmp_path):
    source, out, shared = simple(tmp_path / "source"), simple(tmp_path / "out"), tmp_path / "shared"
    for folder in (source / "tokenizer", shared):
        folder.mkdir()
        (folder / "model").write_text(folder.name)
    (out / "tokenizer").symlink_to(shared)
    (links := tmp_path / "links").mkdir()
    for name in files_in(out):
        (links / name).symlink_to(out / name)
    before = files_in(tmp_path)
    assert "is a link" in command("export", source, out, "--overwrite", status=2)
    assert "links into" in command("export", links, out, "--overwrite", "--weights-only", status=2)
    assert files_in(tmp_path) == before


@pytest.mark.parametrize("form", FORMS)
def test_a_destination_is_replaced_only_on_request_and_only_when_all_is_written(tmp_path, form):
    old, new, out = simple(tmp_path / "old"), simple(tmp_path / "new", 2.0), tmp_path / "out"
    out.mkdir()
    command("export", old, out, *FORMS[form])
    before = files_in(out)
    assert "--overwrite" in command("export", new, out, *FORMS[form], status=2)
    for call, where in (
        ("pwrite", ".distcp .safetensors"),
        ("fsync", ".distcp .safetensors"),
        ("replace", "-tmp"),
    ):
        with faults.failing(
            call, errno.ENOSPC, where=lambda path, ends=where: path.endswith(tuple(ends.split()))
        ):
            text = command("export", new, out, "--overwrite", *FORMS[form], status=2)
        assert "ENOSPC" in text and "was not written" in text and files_in(out) == before
    command("export", new, out, "--overwrite", *FORMS[form])
    assert read(out, form)["w"][0] == 2 and len(files_in(out)) == 2


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("stop", ["full disk", "SIGTERM"])
def test_a_stopped_export_leaves_nothing(tmp_path, form, stop):
    def write(real, target, content, offset):
        if stop == "full disk" and offset:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        if stop == "SIGTERM" and offset == BLOCK_BYTES:
            os.kill(os.getpid(), signal.SIGTERM)
        return real(target, content, offset)

    source = simple(tmp_path / "iter_0000001", size=BLOCK_BYTES // 2)
    with faults.intercept("pwrite", write, where=lambda path: path.endswith((".distcp", ".safetensors"))):
        text = command(
            "export", source, tmp_path / "out", *FORMS[form], status=2 if stop == "full disk" else 130
        )
    assert "out was not written" in text and os.listdir(tmp_path) == [source.name]


@pytest.mark.parametrize("form", FORMS)
def test_at_no_write_does_an_unfinished_export_look_whole(tmp_path, monkeypatch, form):
    """What a kill would leave."""

    def look(real, target, *arguments):
        assert not {".metadata", "model.safetensors.index.json"} & set(os.listdir(out))
        if form == "safetensors" and arguments[-1]:
            with pytest.raises(SafetensorError):
                safe_open(faults.path_of(target), "pt")
        return real(target, *arguments)

    monkeypatch.setenv("FAST_CKPT_BACKEND", "direct")
    source, out = simple(tmp_path / "source", size=BLOCK_BYTES // 2), tmp_path / "out"
    with faults.intercept(
        "pwrite", look, where=lambda path: path.endswith((".distcp", ".safetensors"))
    ) as hits:
        command("export", source, out, *FORMS[form])
    assert len(hits) >= 3


@pytest.mark.parametrize("form", FORMS)
def test_a_source_that_is_replaced_meanwhile_is_not_mixed(tmp_path, form):
    source, pending = simple(tmp_path / "source"), [True]

    def replace(real, *arguments):
        if pending and pending.pop():
            os.replace(simple(tmp_path / "next", 2.0) / ".metadata", source / ".metadata")
        return real(*arguments)

    with faults.intercept("pwrite", replace, where=lambda path: path.endswith((".distcp", ".safetensors"))):
        assert "was replaced" in command("export", source, tmp_path / "out", *FORMS[form], status=2)
    assert not (tmp_path / "out").exists()


def test_bad_sources_and_destinations_are_refused(tmp_path):
    source, other = simple(tmp_path / "runs/a"), simple(tmp_path / "runs/b")
    (tmp_path / "link").symlink_to(source)
    (tmp_path / "empty").mkdir()
    torch.save({}, tmp_path / "model.ckpt")
    (simple(tmp_path / "unfinished") / ".metadata").unlink()
    save(tmp_path / "optimizer", {"optimizer": {"m": MOMENT}})
    before = files_in(tmp_path)
    for given, wanted, cause, *options in (
        (source, source, "lies inside"),
        (source, "link", "lies inside"),
        (source, "runs", "lies inside"),
        (source, source / "inner", "lies inside"),
        (source, "model.ckpt", "is a file"),
        (source, other, "can't replace", "--format=safetensors"),
        (source, "out", "needs --format", "--max-file-size=1GB"),
        ("runs", "out", "holds 2 checkpoints"),
        ("empty", "out", "no checkpoint"),
        ("gone", "out", "ENOENT"),
        ("model.ckpt", "out", "a torch.save file"),
        ("unfinished", "out", "is not whole"),
        ("optimizer", "out", "no weights", "--weights-only"),
    ):
        assert cause in command(
            "export", tmp_path / given, tmp_path / wanted, "--overwrite", *options, status=2
        )
    assert files_in(tmp_path) == before and not (tmp_path / "out").exists()


def test_memory_does_not_grow_with_a_tensor_and_no_framework_is_needed(tmp_path):
    script = """
import re, sys
sys.modules.update(megatron=None, nemo=None, lightning=None, safetensors=None)
from megatron_plugin.cli import diff, export, main, verify
def peak():
    return int(re.search(r"VmHWM:\\s+([0-9]+)", open("/proc/self/status").read())[1]) >> 10
before, (source, out) = peak(), sys.argv[1:]
assert not main(["verify", "--finite", source]) and not main(["export", source, f"{out}/copy"])
assert not main(["diff", source, f"{out}/copy"])
assert not main(["export", source, f"{out}/whole", "--format=safetensors"])
print(peak() - before)
"""
    source = save(tmp_path / "source", {"w": torch.ones(8192, 8192)}, "ours", {"w": [[], [7168]]})
    child = subprocess.run([sys.executable, "-c", script, source, tmp_path], capture_output=True, text=True)
    assert not child.returncode, child.stderr
    assert int(child.stdout.split()[-1]) < 200  # MiB, of the tensor's 256
