"""The least loop that saves and resumes as Megatron-LM and Bridge do, through the objects that they use."""

import torch

from megatron_plugin import FastCkptConfig
from megatron_plugin.distributed.ranks import Ranks
from megatron_plugin.format.trackers import STATE_TRACKER, TEXT_TRACKER, Position
from megatron_plugin.local.tier import start_tier
from megatron_plugin.mcore.publishing import Publishing
from megatron_plugin.mcore.tiered import TieredCheckpointer
from megatron_plugin.run.directory import RunOptions, TrackedRun, wish_for
from megatron_plugin.runs.namings import MegatronNaming
from megatron_plugin.runs.resume import resume

from .sharded import model, split
from .tensors import assert_same_bits

ROWS = 480


class Trainer:
    """Each save holds the weights of one `version`, so that a load shows which save it came from."""

    def __init__(self, directory, *, last_step=None, **settings):
        self.config = FastCkptConfig(**{"block_size": "64KiB", "log_file": "/dev/null"} | settings)
        self.directory, self.alerts = directory, []
        self.checkpointer = TieredCheckpointer(self.config)
        self.run = TrackedRun(RunOptions(directory, MegatronNaming()), self.config)
        self.tier = start_tier(
            self.checkpointer, self.run.catalog, writes_shards=True, last_step=lambda: last_step
        )

    def save(self, step, version, *, asynchronous=False):
        if self.tier:
            self.tier.take_over()
        path = f"{self.directory}/{Position(step).name}"
        with self.checkpointer.clock.timing(step, path) as timed:
            publishing = Publishing(timed, self.run, {"get_checkpoint_name": str})
            names = publishing.replacements()
            with publishing.sharing_failures():
                state = {**split(model(version, ROWS)), "version": version}
                where = names["get_checkpoint_name"](path)
                if request := self.checkpointer.save(state, where, async_sharded_save=asynchronous):
                    request.execute_finalize_fns()
                if timed.ranks.is_first:
                    names["torch"].save({"step": torch.tensor(step)}, f"{path}/train_state.pt")
                    names["shutil"].copy(f"{path}/train_state.pt", f"{self.directory}/{STATE_TRACKER}")
                    with names["open"](f"{self.directory}/{TEXT_TRACKER}", "w") as tracker:
                        tracker.write(str(step))
                names["torch"].distributed.barrier()
        self.run._retention.wait()

    def save_locally(self, step, version, *, asynchronous=False):
        local, queue = self.tier.save_at(step), self.checkpointer.queue
        if not local:
            return
        with self.checkpointer.clock.timing(step, local.store.path) as timed:
            local.watch(timed)
            with timed.surviving():
                state = {**split(model(version, ROWS)), "version": version}
                if request := local.write(state, None, async_sharded_save=asynchronous):
                    request.add_finalize_fn(local.commit)
                    timed.conclude_with(request)
                    queue.schedule_async_request(request)
                else:
                    local.commit()
        queue.maybe_finalize_async_calls(blocking=True)

    def resume(self, step=None):
        """The version that it loaded, or None."""

        def load(choice):
            if not choice.path:
                return None
            loaded = self.checkpointer.load(split(model(-1, ROWS)), choice.path)
            version = loaded.pop("version")
            assert_same_bits(loaded, {key: shard.data for key, shard in split(model(version, ROWS)).items()})
            return version

        wish, catalog = wish_for(step, resumes=True, config=self.config), self.run.catalog
        return resume(
            catalog, wish, load, ranks=Ranks(), own=catalog, alert=self.alerts.append, tier=self.tier
        )
