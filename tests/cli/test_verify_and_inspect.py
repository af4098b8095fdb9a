import collections
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
import yaml

from megatron_plugin import FastWriter
from megatron_plugin.cli import main
from megatron_plugin.format.trackers import STATE_TRACKER, TEXT_TRACKER
from tests.support import faults
from tests.support.checkpoints import read_index

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
WRITERS = {"ours": FastWriter, "stock": dcp.FileSystemWriter}
STOCK_CHECKPOINTS = Path(__file__).parents[1] / "strategies" / "stock_checkpoints"


def save(directory, writer="ours", **more):
    state = {"weight": torch.randn(300, 100), "bias": torch.ones(7, dtype=torch.bfloat16), "epoch": 3}
    dcp.save(state | more, storage_writer=WRITERS[writer](directory))
    return directory


def flip(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def flip_inside(directory, key):
    ((_, chunk),) = read_index(str(directory)).tensors[key].chunks.items()
    flip(directory / chunk.extent.file, chunk.extent.offset + chunk.extent.length // 2)
    return chunk.extent.file


@pytest.fixture
def cli(capsys):
    def cli(command, path, expected_status):
        capsys.readouterr()
        assert main([command, str(path), "--json"]) == expected_status
        document = json.loads(capsys.readouterr().out)
        assert main([command, str(path)]) == expected_status
        return document, capsys.readouterr().out

    return cli


def statuses(document):
    return {os.path.basename(found["path"]): found["status"] for found in document["checkpoints"]}


@pytest.fixture
def run(tmp_path):
    save(tmp_path / "iter_0000010", "stock")
    save(tmp_path / "iter_0000020")
    (tmp_path / TEXT_TRACKER).write_text("20")
    torch.save({"step": torch.tensor(20)}, tmp_path / STATE_TRACKER)
    return tmp_path


@pytest.mark.parametrize("writer", WRITERS)
def test_verify_names_the_file_and_tensor_of_a_flipped_bit(tmp_path, cli, writer):
    document, text = cli("verify", save(tmp_path, writer), 0)
    assert document["whole"] and document["checkpoints"][0]["items_without_crc"] == 0 and ": whole" in text

    file = flip_inside(tmp_path, "weight")
    document, text = cli("verify", tmp_path, 1)
    assert [(p["file"], p["key"]) for p in document["checkpoints"][0]["problems"]] == [(file, "weight")]
    assert f"weight in {file}: its CRC-32" in text
    assert "Values were not read" in cli("inspect", tmp_path, 0)[1]


@pytest.mark.parametrize("command", ["verify", "inspect"])
@pytest.mark.parametrize("writer", WRITERS)
@pytest.mark.parametrize(
    ("pattern", "harm", "cause"),
    [
        ("*.distcp", lambda path: os.truncate(path, 5000), "truncated"),
        ("*.distcp", os.unlink, "is missing"),
        (".metadata", os.unlink, ".metadata is missing"),
        (".metadata", lambda path: os.truncate(path, 100), "unusable"),
    ],
)
def test_structural_damage_is_named(tmp_path, cli, command, writer, pattern, harm, cause):
    (victim,) = save(tmp_path, writer).glob(pattern)
    harm(victim)
    _, text = cli(command, tmp_path, 1)
    assert cause in text and victim.name in text


def test_a_checkpoint_without_crcs_is_not_passed_off_as_checked(tmp_path, cli):
    torch.serialization.set_crc32_options(False)
    try:
        save(tmp_path, "stock")
        torch.save(torch.ones(3), tmp_path / "single.pt")
    finally:
        torch.serialization.set_crc32_options(True)
    assert "3 item(s) have no CRC" in cli("verify", tmp_path, 2)[1]
    assert "1 item(s) have no CRC" in cli("verify", tmp_path / "single.pt", 2)[1]


def test_a_run_is_checked_with_its_trackers(run, cli):
    document, _ = cli("verify", run, 0)
    assert statuses(document) == {"iter_0000010": "whole", "iter_0000020": "whole"}
    assert document["trackers"] == {STATE_TRACKER: "iter_0000020", TEXT_TRACKER: "iter_0000020"}

    (run / TEXT_TRACKER).write_bytes(b"\xef\xbb\xbf 0010\r\n")
    _, text = cli("verify", run, 0)
    assert "the trackers disagree" in text and "without the plugin would exit" in text
    (run / TEXT_TRACKER).write_bytes(b" 0020\r\n")
    assert not cli("verify", run, 0)[0]["notes"]
    (run / TEXT_TRACKER).write_text("")
    assert "it is empty" in cli("inspect", run, 1)[1]
    assert cli("verify", run, 1)[1].endswith("it is empty\n")
    (run / TEXT_TRACKER).write_text("30")
    assert f"iter_0000030, which {TEXT_TRACKER} names, is missing" in cli("verify", run, 1)[1]
    (run / TEXT_TRACKER).unlink()
    (run / STATE_TRACKER).unlink()
    assert "there is no tracker" in cli("verify", run, 0)[1]


def test_a_run_config_that_would_stop_a_resume_is_damage(run, cli):
    (run / "iter_0000010" / "run_config.yaml").write_text("model: {layers: 2}")
    (run / "iter_0000020" / "run_config.yaml").write_text("model: {lay")
    assert statuses(cli("verify", run, 1)[0]) == {"iter_0000010": "whole", "iter_0000020": "damaged"}


def test_run_configs_are_not_read_by_the_slow_parser(run, cli, monkeypatch):
    (run / "iter_0000020" / "run_config.yaml").write_text("model: {layers: 2}")
    monkeypatch.delattr(yaml.scanner.Scanner, "fetch_more_tokens")
    assert cli("inspect", run, 0)[0]["whole"]


def test_a_save_that_never_ended_is_told_from_damage(run, cli):
    (save(run / "iter_0000030") / ".metadata").unlink()
    (run / "iter_0000040").mkdir()
    (run / "iter_0000010" / ".metadata").unlink()
    torch.save({}, run / "iter_0000010" / "train_state.pt")  # which Megatron writes after the commit
    assert list(statuses(cli("verify", run, 1)[0]).values()) == ["damaged", "whole", *["unfinished"] * 2]


def test_a_killed_save_is_unfinished_also_once_later_ones_are_committed(run, cli):
    (save(run / "iter_0000015") / ".metadata").unlink()
    assert list(statuses(cli("verify", run, 1)[0]).values()) == ["whole", "unfinished", "whole"]


@pytest.mark.parametrize("meanwhile", ["deleted", "replaced", "outdated"])
def test_a_run_that_goes_on_under_verify_is_not_damaged(run, capsys, meanwhile):
    def go_on():
        if meanwhile == "replaced":
            return save(run / "iter_0000020")
        if meanwhile == "outdated":
            save(run / "iter_0000030")
            (run / TEXT_TRACKER).write_text("30")
            torch.save({"step": torch.tensor(30)}, run / STATE_TRACKER)
        shutil.rmtree(run / ("iter_0000010" if meanwhile == "deleted" else "iter_0000020"))

    def before_the_first_read(real, *arguments, **keywords):
        if pending:
            pending.pop()()
        return real(*arguments, **keywords)

    pending, name = [go_on], "iter_0000010" if meanwhile == "deleted" else "iter_0000020"
    with faults.intercept("open", before_the_first_read, where=lambda path: f"{name}/__" in path):
        assert main(["verify", str(run), "--json"]) == 0
    found = statuses(json.loads(capsys.readouterr().out))
    assert not pending and set(found.values()) == {"whole"} and len(found) == 2 - (meanwhile == "deleted")


def test_a_nemo_directory_is_checked_with_its_markers(tmp_path, cli):
    directory = tmp_path / "checkpoints"
    for name in ("gpt--step=1", "gpt--step=2-last", "gpt--step=3"):
        save(directory / name / "weights")
    save(directory / "fsdp.ckpt", "stock")
    for name in ("asr--epoch=1.ckpt", "asr--epoch=2.ckpt", "asr--epoch=2-EMA.ckpt"):
        torch.save({"w": torch.ones(3)}, directory / name)
    (directory / "asr.nemo").touch()
    (directory / "logs").mkdir()
    assert len(cli("verify", tmp_path, 0)[0]["checkpoints"]) == 7

    (directory / "gpt--step=2-last-unfinished").touch()
    (directory / "asr--epoch=2-unfinished").touch()
    flip_inside(directory / "gpt--step=3" / "weights", "weight")
    assert statuses(cli("verify", directory, 1)[0]) == {
        "asr--epoch=1.ckpt": "whole",
        "asr--epoch=2.ckpt": "unfinished",
        "asr--epoch=2-EMA.ckpt": "unfinished",
        "fsdp.ckpt": "whole",
        "gpt--step=1": "whole",
        "gpt--step=2-last": "unfinished",
        "gpt--step=3": "damaged",
    }
    for part in ("", "weights"):
        assert cli("verify", directory / "gpt--step=1" / part, 0)[0]["whole"]
        assert "marker" in cli("inspect", directory / "gpt--step=2-last" / part, 1)[1]


def test_megatrons_legacy_format_is_checked_file_by_file(tmp_path, cli):
    for rank in ("mp_rank_00", "mp_rank_01"):
        (folder := tmp_path / "iter_0000005" / rank).mkdir(parents=True)
        torch.save({"w": torch.ones(10_000)}, folder / "model_optim_rng.pt")
    assert len(cli("inspect", folder.parent, 0)[0]["checkpoints"][0]["tensors"]) == 2
    flip(folder / "model_optim_rng.pt", 20_000)
    assert "w in mp_rank_01/model_optim_rng.pt: its CRC-32" in cli("verify", tmp_path, 1)[1]


@pytest.mark.parametrize("writer", WRITERS)
def test_inspect_shows_tensors_and_sizes(tmp_path, cli, capsys, writer):
    document, text = cli("inspect", save(tmp_path, writer, **{f"t{n}": torch.ones(1) for n in range(30)}), 0)
    (found,) = document["checkpoints"]
    assert found["tensors"][:2] == [
        {"key": "weight", "dtype": "float32", "shape": [300, 100], "shards": 1, "bytes": 120_000},
        {"key": "bias", "dtype": "bfloat16", "shape": [7], "shards": 1, "bytes": 14},
    ]
    (data,) = tmp_path.glob("*.distcp")
    assert 0 <= data.stat().st_size - found["bytes"] < 65536  # ours ends on a page
    assert "[300, 100]" in text and "and 12 smaller ones" in text and "t9" not in text
    assert main(["inspect", str(tmp_path), "--all"]) == 0 and "t9" in capsys.readouterr().out


def test_inspect_shows_the_balance_across_ranks(tmp_path, cli):
    dcp.save(
        {name: torch.ones(size) for name, size in (("a", 400_000), ("b", 100_000), ("c", 100_000))},
        storage_writer=dcp.FileSystemWriter(tmp_path, thread_count=3),
    )
    metadata = (tmp_path / ".metadata").read_bytes()
    for number in (1, 2):  # as if three ranks had written them
        (tmp_path / f"__0_{number}.distcp").rename(tmp_path / f"__{number}_0.distcp")
        metadata = metadata.replace(b"__0_%d.distcp" % number, b"__%d_0.distcp" % number)
    (tmp_path / ".metadata").write_bytes(metadata)
    (found,) = cli("inspect", tmp_path, 0)[0]["checkpoints"]
    assert found["rank_bytes"] == {str(r): (tmp_path / f"__{r}_0.distcp").stat().st_size for r in range(3)}
    assert found["rank_imbalance"] == pytest.approx(4, rel=0.02)


class MakesDirectory:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_single_file_is_listed_and_checked_without_running_its_pickle(tmp_path, cli):
    path, loop = tmp_path / "model.ckpt", []
    loop.append(loop)
    state = {
        "state_dict": torch.nn.Linear(100, 200).state_dict(),
        "optimizer": [collections.defaultdict(dict, {0: torch.zeros(2, dtype=torch.float8_e4m3fn)})],
        "parameter": torch.nn.Parameter(torch.ones(1)),
        "others": (MakesDirectory(tmp_path / "ran"), loop, {1, 2}, torch.nn.ReLU(), b"x"),
    }
    torch.save(state, path)
    (found,) = cli("inspect", path, 0)[0]["checkpoints"]
    assert [(t["key"], t["dtype"], t["shape"]) for t in found["tensors"]] == [
        ("state_dict.weight", "float32", [200, 100]),
        ("state_dict.bias", "float32", [200]),
        ("parameter", "float32", [1]),
        ("optimizer.0.0", "float8_e4m3fn", [2]),
    ]
    assert cli("verify", path, 0)[0]["whole"] and not (tmp_path / "ran").exists()
    flip(path, 40_000)
    assert "state_dict.weight in model.ckpt: its CRC-32" in cli("verify", path, 1)[1]
    os.truncate(path, 50_000)
    assert "not a valid container" in cli("inspect", path, 1)[1]


def test_verify_names_every_damaged_tensor_of_a_single_file(tmp_path, cli):
    path, tied = tmp_path / "model.pt", torch.full((3_000_000,), 1, dtype=torch.int32)
    state = {"embedding": tied, "head": tied, "whole": torch.zeros(9), "bias": torch.full((99,), 2.0)}
    torch.save(state | {"note": "some text"}, path)
    content = path.read_bytes()

    def damaged_after_flipping(offset):
        flip(path, offset)
        return [problem["key"] for problem in cli("verify", path, 1)[0]["checkpoints"][0]["problems"]]

    assert damaged_after_flipping(11_000_000) == ["embedding", "head"]
    assert damaged_after_flipping(content.index(state["bias"].numpy().tobytes()))[2:] == ["bias"]
    assert damaged_after_flipping(content.index(b"some text")) == ["data.pkl", "data/0", "data/2"]


@pytest.mark.parametrize("stock", sorted(STOCK_CHECKPOINTS.iterdir()), ids=lambda path: path.name)
def test_the_allow_list_admits_what_each_megatron_writes(stock, cli):
    assert cli("verify", stock, 0)[0]["checkpoints"][0]["items_without_crc"] == 0
    assert cli("inspect", stock, 0)[0]["checkpoints"][0]["tensors"]


@pytest.mark.parametrize("command", ["verify", "inspect"])
def test_metadata_cannot_run_code_or_point_elsewhere(tmp_path, cli, command):
    metadata = save(tmp_path / "ckpt", "stock") / ".metadata"
    original = metadata.read_bytes()
    metadata.write_bytes(pickle.dumps(MakesDirectory(tmp_path / "ran")))
    assert "allow-list" in cli(command, metadata.parent, 1)[1] and not (tmp_path / "ran").exists()

    shutil.copy(metadata.parent / "__0_0.distcp", tmp_path)
    for field, value, cause in (
        ("relative_path", "../__0_0.distcp", "leaves"),
        ("length", 1 << 60, "truncated"),
    ):
        changed = pickle.loads(original)
        setattr(next(iter(changed.storage_data.values())), field, value)
        metadata.write_bytes(pickle.dumps(changed))
        assert cause in cli(command, metadata.parent, 1)[1]


def test_names_from_a_checkpoint_stay_text(tmp_path, cli):
    key = "[/bold]\x1b[2J:smile:\n\u202e"
    directory = save(tmp_path / "[red]\x1b[0m", **{key: torch.ones(10_000)})
    flip_inside(directory, key)
    for command, status in (("verify", 1), ("inspect", 0)):
        _, text = cli(command, directory, status)
        assert r"[/bold]\x1b[2J:smile:\n\u202e" in text and r"[red]\x1b[0m" in text and "\x1b" not in text


def test_what_cannot_be_checked_is_not_called_damaged(run, cli, capsys, monkeypatch):
    (zarr := run / "iter_0000005").mkdir()
    (zarr / "metadata.json").write_text('{"sharded_backend": "zarr"}')
    assert "zarr format" in cli("verify", zarr, 2)[1]
    torch.save({}, run / "old.pt", _use_new_zipfile_serialization=False)
    assert "old format" in cli("inspect", run / "old.pt", 2)[1]

    (run / "empty").mkdir()
    for name, cause in (("gone", "ENOENT"), ("empty", "no checkpoint"), (TEXT_TRACKER, "not a checkpoint")):
        assert main(["verify", str(run / name)]) == 2 and cause in capsys.readouterr().err

    def failing_read(*arguments):
        raise OSError(5, "Input/output error")

    monkeypatch.setattr(os, "preadv", failing_read)
    document, text = cli("verify", run, 2)
    assert set(statuses(document).values()) == {"unreadable"} and "EIO" in text


def test_it_needs_no_framework_and_keeps_the_progress_bar_out_of_the_json(run):
    script = (
        "import sys; sys.modules.update(megatron=None, nemo=None, lightning=None, wandb=None)\n"
        "from megatron_plugin.cli import main\n"
        "sys.exit(main(['inspect', *sys.argv[1:]]) or main(['verify', *sys.argv[1:]]))"
    )
    terminal = os.environ | {"FORCE_COLOR": "1", "TERM": "xterm"}
    child = subprocess.run([sys.executable, "-c", script, run, "--json"], env=terminal, capture_output=True)
    assert child.returncode == 0, child.stderr
    documents = json.loads(b"[" + child.stdout.replace(b"\n}\n{", b"\n},{") + b"]")
    assert [document["whole"] for document in documents] == [True, True]
    assert b"2/2 iter_0000020" in child.stderr
