"""What the ranks of Hugging Face's Trainer run. It never names the plugin."""

import functools
import os
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import wandb
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import (
    MixtralConfig,
    MixtralForCausalLM,
    Trainer,
    TrainerCallback,
    TrainingArguments,
    trainer_utils,
)

from examples.trainers.deepspeed_on_cpu import config_for
from examples.trainers.models import tiny_llama, tokens
from tests.nemo_plugin.faults import die_together, release, wait_for_commits


class Stop(TrainerCallback):
    def __init__(self, until: int | None, killed_after: int | None) -> None:
        self._until, self._killed_after = until, killed_after

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        state.save_steps = args.save_steps  # A resume takes it from the checkpoint.

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if self._killed_after:
            wait_for_commits()
        if state.global_step == self._killed_after:
            wandb.finish()
            die_together()

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if state.global_step == self._until:
            control.should_training_stop = control.should_save = True


class Edits(TrainerCallback):
    """Rewrites the weights and adds a file, as some fine-tuning tools do."""

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        if args.should_save:
            step = Path(args.output_dir, f"checkpoint-{state.global_step}")
            weights = {key: value.clone() for key, value in load_file(step / "model.safetensors").items()}
            save_file(weights, step / "model.safetensors", {"format": "pt", "edited": "yes"})
            (step / "notes.txt").write_text("added")


class Moves(TrainerCallback):
    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        os.rename(
            f"{args.output_dir}/checkpoint-{state.global_step}", f"{args.output_dir}/mine-{state.global_step}"
        )


class Scores(TrainerCallback):
    """Step 2 is the best one that is saved, and step 3 is better."""

    def on_evaluate(self, args: Any, state: Any, control: Any, metrics: Any, **_: Any) -> None:
        metrics["eval_loss"] = {2: 100.0, 3: 200.0}.get(state.global_step, 0.0)


class Resets(TrainerCallback):
    def on_train_begin(
        self, args: Any, state: Any, control: Any, model: Any, lr_scheduler: Any, **_: Any
    ) -> None:
        torch.nn.init.ones_(model.model.norm.weight)
        lr_scheduler.last_epoch = 0


class WritesFirst(Trainer):
    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        (step := Path(self.args.output_dir, f"checkpoint-{self.state.global_step}")).mkdir(exist_ok=True)
        (step / "ema.txt").write_text(str(self.args.seed))
        super()._save_checkpoint(model, trial)


class SavesByItself(Trainer):
    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        self.save_model()


class Peeks(TrainerCallback):
    """Notes what is in the directory as each step begins."""

    def __init__(self, seen: dict[str, Any]) -> None:
        self._listings = seen.setdefault("listings", {})

    def on_step_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._listings[state.global_step] = sorted(p.name for p in Path(args.output_dir).glob("checkpoint-*"))
        if state.global_step == 5:
            release.set()


def train(
    directory: str,
    plugin: bool,
    seen: dict[str, Any],
    *,
    until: int | None = None,
    killed_after: int | None = None,
    resume: str | bool | None = None,
    lora: bool = False,
    trl: bool = False,
    zero: int | None = None,
    callback: str | None = None,
    subclass: str = "Trainer",
    **arguments: Any,
) -> None:
    """Without `resume`, it asks for the last checkpoint as the examples of transformers do."""
    os.environ.update(WANDB_DIR=directory, ACCELERATE_USE_CPU="true")
    if os.environ["WORLD_SIZE"] == "1" and not zero:
        del os.environ["LOCAL_RANK"], os.environ["WORLD_SIZE"]
    if zero:
        arguments["deepspeed"] = config_for(zero) | {"train_micro_batch_size_per_gpu": "auto"}
    usual = {"max_steps": 7, "save_steps": 3, "logging_steps": 1, "report_to": "none", "learning_rate": 0.01}
    options = usual | {"use_cpu": True, "disable_tqdm": True, "per_device_train_batch_size": 2} | arguments
    output = f"{directory}/checkpoints"
    model = get_peft_model(tiny_llama(), LoraConfig(r=4, target_modules=["q_proj"])) if lora else tiny_llama()
    rows = [{"input_ids": row, "labels": row} for row in tokens(0, rows=40)]
    extra = {"edits": Edits, "moves": Moves, "scores": Scores, "resets": Resets, "peeks": lambda: Peeks(seen)}
    callbacks = [
        Stop(until, killed_after),
        *([extra[callback]()] if callback and os.environ["RANK"] == "0" else []),
    ]
    if trl:
        trainer = _trl_trainer(model, output, options, rows, callbacks)
    else:
        arguments_ = TrainingArguments(output, **options)
        trainer = globals()[subclass](
            model, arguments_, train_dataset=rows, eval_dataset=rows[:4], callbacks=callbacks
        )
    if resume is None and os.path.isdir(output):
        resume = trainer_utils.get_last_checkpoint(output)
    try:
        trainer.train(resume_from_checkpoint=resume or None)
    finally:
        wandb.finish()
    seen["losses"] = {row["step"]: row["loss"] for row in trainer.state.log_history if "loss" in row}
    seen["best"], seen["weights"] = trainer.state.best_model_checkpoint, model.state_dict()
    assert torch.save.__module__ == "torch.serialization" and not hasattr(torch.save, "__wrapped__")


def _trl_trainer(model: Any, output: str, options: dict[str, Any], rows: list[Any], callbacks: Any) -> Any:
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from transformers import PreTrainedTokenizerFast
    from trl import SFTConfig, SFTTrainer

    words = Tokenizer(models.WordLevel({str(number): number for number in range(64)}, unk_token="0"))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=words, eos_token="2", pad_token="0")
    data = Dataset.from_list([{"input_ids": row["input_ids"].tolist()} for row in rows])
    config = SFTConfig(output, bf16=False, **options)
    return SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer, callbacks=callbacks)


def train_experts(*args: Any, **options: Any) -> None:
    """`save_pretrained` gives this model's experts other names and shapes than they have in memory."""
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = MixtralConfig(
        vocab_size=64, num_hidden_layers=1, num_local_experts=2, tie_word_embeddings=True, **sizes
    )
    torch.manual_seed(0)
    model = (
        MixtralForCausalLM.from_pretrained(path)
        if (path := options.pop("weights", None))
        else MixtralForCausalLM(config)
    )
    with mock.patch(f"{__name__}.tiny_llama", return_value=model):
        train(*args, **options)


def train_twice(directory: str, *args: Any) -> None:
    """The script looks for a checkpoint once, finds none, and trains two models from their start."""
    os.makedirs(output := f"{directory}/checkpoints")
    assert trainer_utils.get_last_checkpoint(output) is None
    for _ in range(2):
        os.environ.update(LOCAL_RANK="0", WORLD_SIZE="1")
        train(directory, *args, resume=False)


def train_with_a_hub(directory: str, plugin: bool, seen: dict[str, Any]) -> None:
    """The Hub's client is a mock, which notes what each folder holds as its upload is asked for."""

    def upload_folder(folder_path: str, **_: Any) -> Any:
        seen.setdefault("uploads", {})[os.path.basename(folder_path)] = sorted(os.listdir(folder_path))
        (done := Future()).set_result(None)
        return done

    hub = mock.Mock(upload_folder=upload_folder)
    with mock.patch("transformers.trainer.hf_api", return_value=hub):
        train(directory, plugin, seen, push_to_hub=True, hub_strategy="all_checkpoints", hub_model_id="a/b")


def train_on_another_release(*args: Any) -> None:
    """In it, the optimizer is saved by a function that we can't reach."""
    Trainer._save_optimizer_and_scheduler = functools.partialmethod(Trainer._save_optimizer_and_scheduler)
    train(*args)
