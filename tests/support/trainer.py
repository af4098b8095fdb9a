"""The least loop that saves and resumes as Megatron-LM and Bridge do, through the run that they use."""

import torch

from megatron_plugin import FastCkptConfig
from megatron_plugin.format.trackers import STATE_TRACKER, TEXT_TRACKER
from megatron_plugin.mcore.run import MegatronRun
from megatron_plugin.run.directory import RunOptions
from megatron_plugin.runs.namings import MegatronNaming
from megatron_plugin.timing.clock import Clock

from .sharded import model, split
from .tensors import assert_same_bits

ROWS = 480


class Trainer:
    """Each save holds the weights of one `version`, so that a load shows which save it came from."""

    def __init__(self, directory, *, last_step=None, **settings):
        self.config = FastCkptConfig(**{"block_size": "64KiB", "log_file": "/dev/null"} | settings)
        self.directory, self.alerts = directory, []
        self.options = RunOptions(directory, MegatronNaming(), last_step=last_step)
        self.run = MegatronRun(lambda: self.options, Clock(self.config))
        self.checkpointer, self.tier = self.run.checkpointer, self.run._tier
        self.run.alert = self.alerts.append

    def save(self, step, version, *, asynchronous=False):
        self.run.note_training()
        with self.run.step(step) as saving:
            publishing = self.run.publishing({"get_checkpoint_name": str})
            names, path = publishing.replacements(), saving.path
            with publishing.sharing_failures():
                if request := self._save_shards(version, names["get_checkpoint_name"](path), asynchronous):
                    request.execute_finalize_fns()
                if saving.timed.ranks.is_first:
                    names["torch"].save({"step": torch.tensor(step)}, f"{path}/train_state.pt")
                    names["shutil"].copy(f"{path}/train_state.pt", f"{self.directory}/{STATE_TRACKER}")
                    with names["open"](f"{self.directory}/{TEXT_TRACKER}", "w") as tracker:
                        tracker.write(str(step))
                names["torch"].distributed.barrier()
        self.run.directory.wait_for_deletions()

    def save_locally(self, step, version, *, asynchronous=False):
        if self.run.local_save_due(step):
            with self.run.step(step, local=True) as saving:
                if request := self._save_shards(version, saving.path, asynchronous):
                    saving.finish_with(request)
                    self.run.queue.schedule_async_request(request)
            self.run.wait()

    def resume(self, step=None):
        """The version that it loaded, or None."""

        def load(choice):
            if not choice.path:
                return None
            loaded = self.run.load_shards(split(model(-1, ROWS)), choice.path)
            version = loaded.pop("version")
            assert_same_bits(loaded, {key: shard.data for key, shard in split(model(version, ROWS)).items()})
            return version

        return self.run.resume(load, self.options.request(step, self.config))

    def _save_shards(self, version, path, asynchronous):
        state = {**split(model(version, ROWS)), "version": version}
        return self.run.save_shards(state, path, async_sharded_save=asynchronous)
