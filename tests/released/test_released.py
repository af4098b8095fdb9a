"""What a release wrote, and what programs were written against, in a directory named for its commit.

`megatron.tar.xz` is the example's `pretrain()` with `SMALL` and `--async-save`, stopped at step 6.
`nemo3.tar.xz` is the NeMo 3 example after 5 steps, and `tuned.*` are from the code with which
`fast-ckpt tune` writes its choice.
"""

import contextlib
import json
import pkgutil
import shutil
from pathlib import Path

import pytest
import yaml

from megatron_plugin import FastCkptConfig, values
from megatron_plugin.cli import main
from tests.nemo_plugin.faults import flip_weight
from tests.nemo_plugin.runs import Runner
from tests.support.pretrain import Pretrain, megatron_release

SMALL = "--num-layers 1 --hidden-size 8 --num-attention-heads 2 --save-interval 2"
DEFINITIONS = ("flags", "variables", "metrics", "record")


@pytest.fixture(params=["d3bf2a7"])
def release(request):
    return Path(__file__).parent / request.param


@pytest.mark.nemo3
def test_its_names_flags_variables_and_metrics_are_still_there(release):
    from tests.released.surface import parameters, surface

    now = surface()
    for name, before in json.loads((release / "surface.json").read_text()).items():
        if name in DEFINITIONS:
            assert set(before) <= set(now[name])
            continue
        value = pkgutil.resolve_name(name)
        if before:
            # A parameter may gain a default.
            names = [word if word in before else word.partition("=")[0] for word in parameters(value)]
            remaining = iter(names)
            assert all(parameter in remaining for parameter in before), name
            added = [word for word, bare in zip(parameters(value), names, strict=True) if bare not in before]
            assert all("=" in word or "*" in word for word in added), name


@pytest.mark.parametrize("name", ["tuned.yaml", "tuned.json"])
def test_its_config_files_give_the_same_settings(release, name, monkeypatch):
    monkeypatch.setenv("FAST_CKPT_CONFIG", str(release / name))
    written, config = yaml.safe_load((release / name).read_text()), FastCkptConfig()
    assert set(written.values()) != {"auto"}
    for key, value in written.items():
        if value != "auto":
            assert getattr(config, key) == (values.size(value) if key == "block_size" else value)


@pytest.mark.parametrize(("run", "saves"), [("megatron", 3), ("nemo3", 6)])
def test_its_runs_verify_and_report(release, run, saves, tmp_path, capsys):
    shutil.unpack_archive(release / f"{run}.tar.xz", tmp_path)
    (checkpoints,) = tmp_path.rglob("checkpoints")
    assert main(["verify", str(checkpoints), "--json"]) == 0
    assert [found["status"] for found in json.loads(capsys.readouterr().out)["checkpoints"]] == ["whole"] * 3
    assert main(["report", str(checkpoints), "--json"]) == 0
    assert sum(found["saves"] for found in json.loads(capsys.readouterr().out)["runs"]) == saves


@pytest.mark.training
def test_its_megatron_run_falls_back_goes_on_and_is_pruned(release, tmp_path):
    assert megatron_release() >= (0, 21), "older releases can't read what 0.21 wrote"
    shutil.unpack_archive(release / "megatron.tar.xz", tmp_path)
    with contextlib.closing(Pretrain()) as pretrain:
        expected = pretrain.resume_with_stock(tmp_path / "checkpoints", tmp_path / "stock", 4, SMALL).losses
        flip_weight(tmp_path / "checkpoints/iter_0000006", "word_embeddings")
        run = pretrain(tmp_path, f"{SMALL} --fast-ckpt --fast-ckpt-keep 3").succeeded()
    assert run.losses == expected and list(expected) == [5, 6, 7]
    assert run.steps_on_disk == [4, 6, 7]


@pytest.mark.nemo3
def test_its_nemo_run_falls_back(release, tmp_path):
    shutil.unpack_archive(release / "nemo3.tar.xz", tmp_path)
    flip_weight(next(tmp_path.rglob("*-last.ckpt")))
    with contextlib.closing(Runner("tests.nemo_plugin.nemo3_jobs")) as nemo:
        assert nemo(tmp_path, steps=6).succeeded().seen[0]["first_step"] == 4
