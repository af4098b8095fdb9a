"""The least loop that saves and resumes as Megatron-LM and Bridge do, through the run that they use."""

import os
import shutil

import torch
from megatron.core import dist_checkpointing

from megatron_plugin import FastCkptConfig
from megatron_plugin.format.trackers import STATE_TRACKER, TEXT_TRACKER
from megatron_plugin.mcore.run import MegatronRun
from megatron_plugin.run.directory import RunOptions
from megatron_plugin.runs.namings import MegatronNaming
from megatron_plugin.timing.clock import Clock

from .sharded import model, split
from .tensors import assert_same_bits

ROWS = 480
# `save_checkpoint` needs none of Megatron's own, but the run expects these names in its module.
ensure_directory_exists = cleanup_old_non_persistent_checkpoint = None


def get_checkpoint_name(directory, step):
    return os.path.join(directory, MegatronNaming().name(step))


def schedule_async_save(request):
    request.execute_finalize_fns()


def save_checkpoint(state, directory, step, asynchronous):
    path = get_checkpoint_name(directory, step)
    if request := dist_checkpointing.save(state, path, async_sharded_save=asynchronous):
        schedule_async_save(request)
    if torch.distributed.get_rank() == 0:
        torch.save({"step": torch.tensor(step)}, f"{path}/train_state.pt")
        shutil.copy(f"{path}/train_state.pt", f"{directory}/{STATE_TRACKER}")
        with open(f"{directory}/{TEXT_TRACKER}", "w") as tracker:
            tracker.write(str(step))
    torch.distributed.barrier()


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
        with self.run.step(step), self.run.publishing(save_checkpoint, schedule_async_save) as save:
            save(_state(version), self.directory, step, asynchronous)
        self.run.directory.wait_for_deletions()

    def save_locally(self, step, version, *, asynchronous=False):
        if self.run.local_save_due(step):
            with self.run.step(step, local=True) as saving:
                if request := self.run.save_shards(
                    _state(version), saving.path, async_sharded_save=asynchronous
                ):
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


def _state(version):
    return {**split(model(version, ROWS)), "version": version}
