"""`from_pretrained` loads what `export` makes of Lightning's checkpoints, or `export` has warned."""

import json
import os
from unittest import mock

import pytest
import torch
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, MixtralConfig, MixtralForCausalLM

from tests.cli.exported_models import TOKENS, assert_loads_with_logits, logits_of, tiny_model
from tests.support.commands import command, differences, report

pytestmark = pytest.mark.trainers
PREFIX = "--strip-prefix=state_dict.model."


class Module(LightningModule):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def configure_model(self):
        if self.device_mesh is not None:
            fully_shard(self.model, mesh=self.device_mesh["data_parallel"])

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.01)

    def training_step(self, batch):
        return self.model(batch, labels=batch).loss


def train(directory, strategy="auto", *, tied=False, steps=2):
    """Leaves `last.ckpt` and `config.json` in `directory`, and returns the trained model's logits."""
    torch.manual_seed(0)
    module = Module(tiny_model(directory, tied=tied))
    quiet = dict.fromkeys(
        ("logger", "enable_progress_bar", "enable_model_summary", "enable_checkpointing"), False
    )
    with mock.patch.dict(os.environ):  # Lightning sets the variables of a rank.
        trainer = Trainer(accelerator="cpu", devices=1, strategy=strategy, max_steps=steps, **quiet)
        trainer.fit(module, DataLoader([TOKENS] * steps, batch_size=None))
        trainer.save_checkpoint(directory / "last.ckpt")
    return logits_of(module.model)


def export(home, out, *options, config=None):
    arguments = home / "last.ckpt", out, "--format=safetensors", "--config", config or home
    return "\n".join(report("export", *arguments, *options)["notes"])


@pytest.fixture(scope="module")
def one_file(tmp_path_factory):
    return (home := tmp_path_factory.mktemp("one_file")), train(home, tied=True)


def test_lightnings_file_loads(one_file, tmp_path):
    home, logits = one_file
    assert "config.json" not in export(home, tmp_path, PREFIX, "--max-file-size=4KB")
    assert_loads_with_logits(tmp_path, logits)


@pytest.mark.usefixtures("one_rank")
def test_lightnings_fsdp2_directory_loads(tmp_path):
    logits = train(tmp_path, ModelParallelStrategy(data_parallel_size=1, tensor_parallel_size=1))
    assert (tmp_path / "last.ckpt/.metadata").exists()
    assert "config.json" not in export(tmp_path, tmp_path / "out", PREFIX)
    assert_loads_with_logits(tmp_path / "out", logits)


def test_an_export_replaces_the_single_file_that_transformers_would_prefer(one_file, tmp_path):
    home, logits = one_file
    tiny_model(tmp_path).save_pretrained(tmp_path)
    export(home, tmp_path, PREFIX, "--overwrite")
    assert_loads_with_logits(tmp_path, logits)


def test_a_cast_model_loads_in_its_new_dtype(one_file, tmp_path):
    home, _ = one_file
    settings = json.loads((home / "config.json").read_text()) | {"dtype": "float32"}
    (config := tmp_path / "mine.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    export(home, tmp_path / "out", PREFIX, "--dtype=bfloat16", config=config)
    assert AutoModelForCausalLM.from_pretrained(tmp_path / "out").dtype == torch.bfloat16


@pytest.mark.parametrize("options", [[], ["--strip-prefix=optimizer_states."]])
def test_names_that_do_not_fit_get_a_warning_and_the_prefix_that_would(one_file, tmp_path, options):
    notes = export(one_file[0], tmp_path, *options)
    assert "would leave random" in notes and notes.endswith("would fit with --strip-prefix state_dict.model.")


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({"vocab_size": 33}, "model.embed_tokens.weight is [32, 16], not [33, 16]"),
        ({"num_hidden_layers": 2}, "would leave random: model.layers.1."),
        (
            {"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}},
            "not checked against config.json",
        ),
    ],
)
def test_another_models_config_gets_a_warning(one_file, tmp_path, change, warning):
    home, _ = one_file
    (tmp_path / "config.json").write_text(json.dumps(json.loads((home / "config.json").read_text()) | change))
    notes = export(home, tmp_path / "out", PREFIX, config=tmp_path)
    assert warning in notes and "would fit" not in notes


@pytest.mark.parametrize("kind", ["tied", "renamed experts"])
def test_what_save_pretrained_writes_fits_its_config(tmp_path, kind):
    sizes = {"hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 32}
    experts = MixtralConfig(num_attention_heads=2, num_key_value_heads=2, num_local_experts=2, **sizes)
    model = tiny_model(tmp_path, tied=True) if kind == "tied" else MixtralForCausalLM(experts)
    model.save_pretrained(saved := tmp_path / "saved", max_shard_size="4KB")
    text = command("export", saved, tmp_path / "out", "--format=safetensors", "--config", saved)
    assert "of config.json" not in text and "not checked against" not in text
    assert_loads_with_logits(tmp_path / "out", logits_of(model))


def test_diff_tells_two_of_lightnings_files_apart(one_file, tmp_path):
    home, _ = one_file
    train(tmp_path / "again", tied=True)
    command("diff", home / "last.ckpt", tmp_path / "again/last.ckpt")
    train(tmp_path / "later", tied=True, steps=3)
    document = report("diff", home / "last.ckpt", tmp_path / "later/last.ckpt", status=1)
    assert "state_dict.model.lm_head.weight" in differences(document) and "global_step" in document["objects"]
