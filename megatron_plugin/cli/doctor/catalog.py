"""The trainers that the switch knows, and what each gets. A test holds docs/trainers.md to `GETS`."""

from typing import NamedTuple


class Gets(NamedTuple):
    """Besides our writer, a record of each save and a checked load, which all get."""

    fallback: str
    asynchronous: str
    keep: str
    local_tier: str


class Trainer(NamedTuple):
    name: str
    package: str  # It is installed if this is. The switch's routes under it are the trainer's.
    distribution: str
    modules: tuple[str, ...]  # Every job of it imports these, so it fits only if the switch reaches them.
    gets: Gets
    note: str = ""


_MEGATRON = Gets("Yes", "Its own option", "Yes", "Yes")
_NEMO = Gets("Yes", "NeMo 2's own option", "No: save_top_k", "NeMo 2")
_HUGGING_FACE = Gets("Yes", "asynchronous=on", "Yes", "Without DeepSpeed and FSDP")
_LIGHTNING = Gets('With ckpt_path="last"', "asynchronous=on", "With save_top_k=-1", "No")
_DEEPSPEED = Gets("Without a tag", "asynchronous=on", "Yes", "No")
_VERL = Gets("With resume_mode=auto", "asynchronous=on, for PPO with FSDP", "Yes", "No")
_SINGLE_CALLS = Gets("No", "Its own option", "No", "No")

# Each row of the table in the docs, by the first trainer that it names.
GETS = {
    "Megatron-LM": _MEGATRON,
    "NeMo": _NEMO,
    "Hugging Face Trainer": _HUGGING_FACE,
    "Lightning": _LIGHTNING,
    "DeepSpeed": _DEEPSPEED,
    "verl": _VERL,
    "Fabric with FSDP2": _SINGLE_CALLS,
}

_DCP, _VERL_FILES = "torch.distributed.checkpoint", "verl.utils.checkpoint"
TRAINERS = (
    Trainer("Megatron-LM", "megatron.training", "megatron-core", ("megatron.training",), _MEGATRON),
    Trainer(
        "Megatron Bridge",
        "megatron.bridge",
        "megatron-bridge",
        ("megatron.bridge.training.checkpointing",),
        _MEGATRON,
    ),
    Trainer(
        "NeMo", "nemo", "nemo-toolkit", ("nemo.utils.exp_manager", "lightning.pytorch.trainer.call"), _NEMO
    ),
    Trainer(
        "torchtitan", "torchtitan", "torchtitan", ("torchtitan.components.checkpointer.base",), _MEGATRON
    ),
    Trainer(
        "Hugging Face Trainer",
        "transformers",
        "transformers",
        ("transformers.trainer", "transformers.trainer_utils"),
        _HUGGING_FACE,
    ),
    Trainer("Lightning", "lightning", "lightning", ("lightning.pytorch.trainer.call",), _LIGHTNING),
    Trainer(
        "pytorch_lightning",
        "pytorch_lightning",
        "pytorch-lightning",
        ("pytorch_lightning.strategies.model_parallel",),
        _SINGLE_CALLS,
        "Only its FSDP2 saves are reached. Import lightning.pytorch for the rest",
    ),
    Trainer("DeepSpeed", "deepspeed", "deepspeed", ("deepspeed.runtime.engine",), _DEEPSPEED),
    Trainer(
        "verl",
        "verl",
        "verl",
        (f"{_VERL_FILES}.checkpoint_manager", f"{_VERL_FILES}.fsdp_checkpoint_manager"),
        _VERL,
    ),
    Trainer(
        "Megatron Core",
        "megatron.core",
        "megatron-core",
        ("megatron.core.dist_checkpointing.serialization",),
        _SINGLE_CALLS,
    ),
    Trainer(
        "PyTorch DCP",
        "torch",
        "torch",
        (f"{_DCP}.state_dict_saver", f"{_DCP}.state_dict_loader"),
        _SINGLE_CALLS,
    ),
)
