"""What NeMo adds to a resume: `resume_if_exists` finds a checkpoint, which another may replace."""

from typing import Any

from megatron_plugin.distributed.ranks import Ranks
from megatron_plugin.runs.choice import FALLBACK_OFF, NAMED
from megatron_plugin.trainers.lightning.resume import Resume

from . import nemo_hooks
from .preserve import preserve


class NemoResume(Resume):
    def _wants_to_resume(self) -> bool:
        return nemo_hooks.wants_to_resume(self._trainer)

    def _restore_from(self, original: Any, checkpoint_path: Any) -> None:
        trainer, location = self._trainer, self._saver.location(checkpoint_path)
        # NeMo presets the path that it has found. One from `fit(ckpt_path=...)` is the user's.
        found = self._continues and str(trainer.ckpt_path) == str(checkpoint_path)
        owner = nemo_hooks.owner_of_found_checkpoint(trainer, location) if found else None
        no_fallback = None if self._run.config.fallback else FALLBACK_OFF
        no_fallback = no_fallback if Ranks().from_first(owner is not None) else NAMED

        def restore(path: Any) -> bool:
            original(path)
            return path is not checkpoint_path

        fell_back = self._through_run(
            checkpoint_path, restore, no_fallback, continues=self._continues, preserve=preserve
        )
        if fell_back and owner:
            nemo_hooks.keep_as_last(owner, location, trainer.strategy)
