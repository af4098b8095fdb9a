"""The trainers whose checkpoints are `torch.save` and safetensors files. `asynchronous` is our setting."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from tests.adapters.driver import Options, Ranks
from tests.adapters.drivers.forked import ForkedDriver
from tests.support.faults import is_our_zip, ranks_with_our_files

_NO_LOCAL_TIER = {"local tier": "This job makes no local checkpoints"}


class FileTrainer(ForkedDriver):
    marker = "trainers"
    tensor, loss = "", "loss"

    def run(self, home: Path, options: Options, **arguments: Any) -> Ranks:
        if options.asynchronous:
            options = dataclasses.replace(
                options, variables=options.variables | {"FAST_CKPT_ASYNCHRONOUS": "on"}
            )
        return super().run(home, options, until=options.until, **arguments)

    def our_writers(self, checkpoint: Path) -> set[int]:
        writers = set()
        for manifest in checkpoint.rglob("fast_ckpt_step.json"):
            members = json.loads(manifest.read_text())["checkpoint"]["members"]
            zips = {name: rank for name, (_, _, rank) in members.items() if name.endswith((".pt", ".pth"))}
            assert all(is_our_zip(manifest.with_name(name)) for name in zips)
            writers.update(zips.values())
        return writers


class HuggingFace(FileTrainer):
    jobs = "tests.trainers.hugging_face_jobs"
    loss, name_of_step_5 = "train/loss", "checkpoint-5"
    lora, moment = False, "optimizer.state.0.exp_avg"

    def launch(self, home: Path, options: Options) -> Ranks:
        named = str(self.paths(home, options.named_step)[0]) if options.named_step else None
        more = {"killed_after": options.killed_after, "resume": named, "lora": self.lora}
        return self.run(home, options, save_steps=options.interval, report_to="wandb", **more)

    def paths(self, home: Path, step: int) -> list[Path]:
        return list(self.directory(home).glob(f"checkpoint-{step}"))

    def tensors_of(self, checkpoint: Path) -> Path:
        return next(checkpoint.glob("*model.safetensors"))


class HuggingFaceLora(HuggingFace):
    ranks, lora = 1, True


class DeepSpeedZero2(FileTrainer):
    jobs = "tests.trainers.deepspeed_jobs"
    name_of_step_5, lacks = "global_step5", _NO_LOCAL_TIER
    stage, moment = 2, "optimizer_state_dict.base_optimizer_state.state.0.exp_avg"
    loads_optimizer = "deepspeed.runtime.engine:DeepSpeedEngine._load_zero_checkpoint"

    def launch(self, home: Path, options: Options) -> Ranks:
        load = {"tag": f"global_step{options.named_step}"} if options.named_step else None
        return self.run(home, options, stage=self.stage, interval=options.interval, load=load, logs=True)

    def paths(self, home: Path, step: int) -> list[Path]:
        return list(self.directory(home).glob(f"global_step{step}"))

    def tensors_of(self, checkpoint: Path) -> Path:
        return checkpoint / "zero_pp_rank_1_mp_rank_00_optim_states.pt"


class DeepSpeedZero3(DeepSpeedZero2):
    stage, moment = 3, "optimizer_state_dict.optimizer_state_dict.state.0.exp_avg"


class Lightning(FileTrainer):
    jobs = "tests.trainers.lightning_jobs"
    ranks, saves_per_step, sharded = 1, 2, False
    name_of_step_5, lacks = "step=5.ckpt", _NO_LOCAL_TIER
    moment = "optimizer_states.0.state.0.exp_avg"

    def launch(self, home: Path, options: Options) -> Ranks:
        resume = str(self.paths(home, options.named_step)[0]) if options.named_step else "last"
        more = {"resume": resume, "enable_version_counter": False, "logs": True}
        return self.run(home, options, sharded=self.sharded, interval=options.interval, **more)

    def paths(self, home: Path, step: int) -> list[Path]:
        """`last.ckpt` belongs to the step that was saved last."""
        numbered = {path for path in self.directory(home).glob("step=*.ckpt") if path.name != "step=5.ckpt"}
        own = list(self.directory(home).glob(f"step={step}.ckpt"))
        is_newest = own and own[0] == max(numbered, default=None)
        return own + (list(self.directory(home).glob("last.ckpt")) if is_newest else [])

    def our_writers(self, checkpoint: Path) -> set[int]:
        return ranks_with_our_files(checkpoint) if self.sharded else {0} if is_our_zip(checkpoint) else set()


class LightningFsdp2(Lightning):
    ranks, sharded, tensor = 2, True, "net.0.weight"
    moment = "optimizer_0.state.net.0.weight.exp_avg"


class Verl(FileTrainer):
    marker, jobs = "clients", "tests.clients.verl_jobs"
    name_of_step_5, lacks = "global_step_5", _NO_LOCAL_TIER
    logged_part, moment = "actor", "optimizer.state.0.exp_avg"

    def launch(self, home: Path, options: Options) -> Ranks:
        named = self.paths(home, options.named_step) if options.named_step else None
        resume = {"resume_mode": "resume_path", "resume_from_path": str(named[0])} if named else {}
        return self.run(home, options, interval=options.interval, logs=True, **resume)

    def paths(self, home: Path, step: int) -> list[Path]:
        return list(self.directory(home).glob(f"global_step_{step}"))

    def tensors_of(self, checkpoint: Path) -> Path:
        return checkpoint / "actor/optim_world_size_2_rank_1.pt"


FILE_TRAINERS = [
    HuggingFace,
    HuggingFaceLora,
    DeepSpeedZero2,
    DeepSpeedZero3,
    Lightning,
    LightningFsdp2,
    Verl,
]
