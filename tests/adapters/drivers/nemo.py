"""NeMo 2's `llm.train` with `MegatronStrategy`, and NeMo 3's `.ckpt` files under `exp_manager`."""

from pathlib import Path

from tests.adapters.driver import Options, Ranks
from tests.adapters.drivers.forked import ForkedDriver
from tests.support.faults import is_our_zip

_ROTATES = {"keep": "save_top_k decides what is kept"}


class Nemo(ForkedDriver):
    saves_per_step = 2  # One is for top-k, and one is `-last`.

    def named_path(self, home: Path, options: Options) -> str | None:
        return str(min(self.paths(home, options.named_step), key=_is_last)) if options.named_step else None


class Nemo2(Nemo):
    marker = "nemo2"
    jobs = "tests.adapters.drivers.nemo2_job"
    tensor, loss = "linear_fc1.weight", "reduced_train_loss"
    name_of_step_5 = "gpt--step=4.ckpt"  # With a score in its name, NeMo's own top-k would delete it.
    lacks = _ROTATES
    moment = "optimizer.state.exp_avg.module.embedding.word_embeddings.weight"

    def launch(self, home: Path, options: Options) -> Ranks:
        return self.run(
            home,
            options,
            steps=options.until,
            interval=options.interval,
            resume_from_path=self.named_path(home, options),
            ckpt_async_save=options.asynchronous,
            killed_after=options.killed_after,
            # Stock's first save takes longer than the rest of a job, and only its first job's are used.
            saves="FAST_CKPT" in options.variables or not self.directory(home).exists(),
        )

    def directory(self, home: Path) -> Path:
        return home / "gpt/checkpoints"

    def paths(self, home: Path, step: int) -> list[Path]:
        """The names count from 0."""
        return sorted(self.directory(home).glob(f"*step={step - 1}*"))

    def tensors_of(self, checkpoint: Path) -> Path:
        return checkpoint / "weights"


class Nemo3(Nemo):
    marker = "nemo3"
    jobs = "tests.adapters.drivers.nemo3_job"
    ranks = 1
    tensor, loss = "", "train_loss"
    name_of_step_5 = "tiny--val_loss=9.0000-step=5.ckpt"
    moment = "optimizer_states.0.state.0.exp_avg"
    lacks = _ROTATES | {
        "local tier": "This job makes no local checkpoints",
        "async": "AsyncCheckpointIO is not a way of saving that fast-ckpt knows",
    }

    def launch(self, home: Path, options: Options) -> Ranks:
        named = self.named_path(home, options)
        for last in self.directory(home).glob("*-last.ckpt"):
            if named and last not in self.paths(home, options.named_step):
                last.unlink()  # A user who rolls back must, as `exp_manager` refuses a run with two.
        overrides = [
            f"trainer.val_check_interval={options.interval}",
            "+exp_manager.checkpoint_callback_params.save_nemo_on_train_end=false",
        ]
        return self.run(
            home,
            options,
            steps=options.until,
            overrides=overrides,
            ckpt_path=named,
            asynchronous=options.asynchronous,
        )

    def directory(self, home: Path) -> Path:
        return home / "tiny/checkpoints"

    def paths(self, home: Path, step: int) -> list[Path]:
        return sorted(self.directory(home).glob(f"*step={step}*.ckpt"))

    def our_writers(self, checkpoint: Path) -> set[int]:
        return {0} if is_our_zip(checkpoint) else set()


def _is_last(checkpoint: Path) -> bool:
    return "-last" in checkpoint.name
