"""`from_pretrained` loads what `export` makes of a checkpoint of torchtitan's own manager."""

import pytest
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torchtitan.components.checkpointer import CheckpointManager
from torchtitan.components.optim import AdamW, LRSchedulersContainer, OptimizersContainer

from tests.cli.exported_models import TOKENS, assert_loads_with_logits, logits_of, tiny_model
from tests.support.commands import report

pytestmark = pytest.mark.clients


@pytest.mark.usefixtures("one_rank")
def test_torchtitans_checkpoint_loads(tmp_path):
    model = fully_shard(tiny_model(tmp_path), mesh=init_device_mesh("cpu", (1,)))
    adam = AdamW.Config(pattern=".*", lr=0.01)
    optimizers = OptimizersContainer.Config(optimizers=[adam]).build(model_parts=[model])
    schedulers = LRSchedulersContainer.Config(warmup_steps=1).build(optimizers=optimizers, training_steps=9)
    parts = {
        "model_parts": [model],
        "optimizers": optimizers,
        "lr_schedulers": schedulers,
        "extra_states": {},
    }
    config = CheckpointManager.Config(folder="checkpoints", interval=1, keep_latest_k=0)
    manager = CheckpointManager(config, ema=None, sd_adapter=None, base_folder=str(tmp_path), **parts)
    model(TOKENS, labels=TOKENS).loss.backward()
    optimizers.step()
    manager.save(1)
    manager.close()

    arguments = (
        tmp_path / "checkpoints/step-1",
        tmp_path / "out",
        "--format=safetensors",
        "--config",
        tmp_path,
    )
    (unused,) = [note for note in report("export", *arguments)["notes"] if "config.json" in note]
    assert "does not use" in unused and "optimizer." in unused
    assert not report("export", *arguments, "--weights-only", "--overwrite")["notes"]
    assert_loads_with_logits(tmp_path / "out", logits_of(model))
