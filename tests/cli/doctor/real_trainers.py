"""`doctor` on the real trainers. Their imports are slow, so only `make test-long` names this file."""

import pytest

from tests.support.doctor import report, statuses


def fitting(marker, *names):
    return [pytest.param(name, marks=getattr(pytest.mark, marker)) for name in names]


@pytest.mark.parametrize(
    "name",
    [
        *fitting("nemo3", "NeMo", "Megatron Core"),
        *fitting("clients", "Megatron-LM", "torchtitan", "verl"),
        *fitting("trainers", "Hugging Face Trainer", "Lightning", "pytorch_lightning", "DeepSpeed"),
    ],
)
def test_a_supported_trainer_fits(name):
    found = report(of=[name])
    assert statuses(found) == {name: "fits"}, found["trainers"]


@pytest.mark.parametrize(
    ("name", "change", "status"),
    [
        pytest.param(
            "Megatron Core",
            ("megatron.core.dist_checkpointing.validation", "del module.validate_integrity_and_strict_load"),
            "does not fit",
            marks=pytest.mark.nemo3,
        ),
        pytest.param(
            "verl",
            ("verl.trainer.ppo.ray_trainer", "module.RayPPOTrainer._save_checkpoint = lambda self, new: 0"),
            "does not fit",
            marks=pytest.mark.clients,
        ),
        pytest.param(
            "Lightning",
            ("lightning.fabric.strategies.model_parallel", "module._distributed_checkpoint_load = print"),
            "fits in part",
            marks=pytest.mark.trainers,
        ),
    ],
)
def test_a_fork_that_has_changed_one_function_is_found_out(tmp_path, monkeypatch, name, change, status):
    module, statement = change
    (tmp_path / "sitecustomize.py").write_text(f"import {module} as module\n{statement}\n")
    monkeypatch.syspath_prepend(tmp_path)
    (found,) = report(of=[name])["trainers"]
    assert found["status"] == status and "does not fit" in found["notes"][0], found
