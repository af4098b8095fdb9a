"""Interrupts a save at each line that the calling thread runs in our code, and checks what is left.

With `INTERRUPTS=all` the sweep takes every line. Otherwise it takes a seeded sample.
"""

import collections
import gc
import itertools
import os
import random
import shutil
import sys
import zipfile
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from megatron.core import dist_checkpointing

import megatron_plugin
from megatron_plugin import FastCkptConfig, async_save_and_time, install, save_and_time
from megatron_plugin.mcore import compat
from megatron_plugin.saving import background
from megatron_plugin.saving.checkpointer import Checkpointer
from megatron_plugin.saving.repeats import DuplicateSaves
from megatron_plugin.stores.posix import PosixStore
from megatron_plugin.torchfiles.torch_file import save_torch_file

from . import faults
from .buckets import Bucket
from .sharded import load, model, small_blocks, whole
from .tensors import assert_same_bits, blank_like

PACKAGE = os.path.dirname(megatron_plugin.__file__)
SAMPLE = 25


def at_each_line(action, on_line):
    """Calls `on_line(place)` before each line of ours. A place is a file, a line, and which visit that is."""
    visits = collections.Counter()

    def trace(frame, event, _):
        if event == "line":
            visits[line := (frame.f_code.co_filename, frame.f_lineno)] += 1
            on_line((*line, visits[line]))
        return trace

    sys.settrace(lambda frame, *_: trace if frame.f_code.co_filename.startswith(PACKAGE) else None)
    try:
        action()
    finally:
        sys.settrace(None)


class Timed:
    """Each front saves one version of the model, and loads it with stock's reader."""

    last_file = ".metadata"  # whose existence says that a save was committed

    def __init__(self):
        self.strategy = small_blocks(timeout=20)

    def forget_plans(self):
        for checkpointer in Checkpointer._in_process:
            checkpointer.plans.clear()

    def save(self, version, path):
        save_and_time(self.state(version), path, step=version, strategy=self.strategy)

    def state(self, version):
        return {**whole(model(version)), "version": version}

    def load(self, path):
        loaded = load(whole(blank_like(model(0))), path)
        return loaded.pop("version"), loaded

    def assert_our_writer_ran(self, path):
        faults.assert_our_writer_ran(path)


class TimedAsync(Timed):
    def save(self, version, path):
        async_save_and_time(self.state(version), path, step=version, strategy=self.strategy).wait()


class MegatronAsync(Timed):
    """Under the switch, with the request run as a stock queue would."""

    def __init__(self):
        install()

    def save(self, version, path):
        options = compat.stock_async_options()
        request = dist_checkpointing.save(self.state(version), path, async_sharded_save=True, **options)
        for finalize in request.finalize_fns:
            finalize()


class Dcp(MegatronAsync):
    def save(self, version, path):
        dcp.save({**model(version), "version": version}, checkpoint_id=path)

    def load(self, path):
        loaded = {**blank_like(model(0)), "version": None}
        dcp.load.stock_function(loaded, checkpoint_id=path)
        return loaded.pop("version"), loaded


class DcpAsync(Dcp):
    def save(self, version, path):
        dcp.async_save({**model(version), "version": version}, checkpoint_id=path).result()


class OwnPlanner(Dcp):
    class Planner(dcp.DefaultSavePlanner):
        pass

    def save(self, version, path):
        dcp.save({**model(version), "version": version}, checkpoint_id=path, planner=self.Planner())


class SingleFile(Timed):
    """As Lightning does, it saves a step as two `torch.save` files, of which the second is a reflink."""

    last_file = "last.ckpt"

    def __init__(self):
        self.checkpointer = Checkpointer(FastCkptConfig())
        self.repeats = DuplicateSaves(self.checkpointer.resources)
        faults.imitate_reflinks().start()

    def save(self, version, path):
        self.repeats.forget()
        state = {**model(version), "version": version}
        for name in ("top.ckpt", self.last_file):
            store = PosixStore(os.path.join(path, name), self.checkpointer.config.timeout)
            with self.checkpointer.clock.timing(version, store.path):
                save_torch_file(self.checkpointer, state, store, self.repeats)

    def load(self, path):
        loaded = torch.load(path / self.last_file)
        return loaded.pop("version"), loaded

    def assert_our_writer_ran(self, path):
        """Torch's zip starts with the pickle. No hidden file may be left either."""
        assert zipfile.ZipFile(path / self.last_file).namelist()[-1] == "archive/data.pkl"
        assert sorted(os.listdir(path)) == [self.last_file, "top.ckpt"]


FRONTS = {
    front.__name__: front
    for front in (Timed, TimedAsync, MegatronAsync, Dcp, DcpAsync, OwnPlanner, SingleFile)
}


def sweep(rank, front_name, scratch, endpoint=None):
    """Returns how many interrupts it has raised. With an `endpoint`, the saves go to a bucket there."""
    bucket = endpoint and Bucket(endpoint)
    os.environ.update(
        bucket.variables if bucket else {}, FAST_CKPT_TIMEOUT="20", FAST_CKPT_BLOCK_SIZE="64KiB"
    )
    os.environ["FAST_CKPT_LOG_FILE"] = os.devnull
    sys.stdout = sys.stderr = open(os.devnull, "w")  # noqa: SIM115
    front, numbers, raised = FRONTS[front_name](), itertools.count(), 0
    root = bucket.url if bucket else str(scratch)

    def version_in(name):
        copy = Path(scratch, name)
        if bucket:
            shutil.rmtree(copy, ignore_errors=True)
            bucket.download(name, copy)
        if not (copy / front.last_file).exists():
            return None
        version, tensors = front.load(copy)
        assert_same_bits(tensors, model(version))
        front.assert_our_writer_ran(copy)
        return version

    def prepare(replaces):
        name = f"save-{next(numbers)}"
        if replaces:
            front.save(1, f"{root}/{name}")
        else:
            front.forget_plans()
        return name

    def interrupt(place, replaces):
        name, hits = prepare(replaces), []

        def raise_there(here):
            if here == place:
                hits.append(here)
                raise KeyboardInterrupt

        try:
            at_each_line(lambda: front.save(2, f"{root}/{name}"), raise_there)
        except (KeyboardInterrupt, dcp.CheckpointException):  # Torch wraps what its writer raises.
            assert hits
            background.wait_for_saves()
            assert version_in(name) in (1 if replaces else None, 2)
            # Only a save that a queue holds may still be waiting for its commit.
            pending = [save for owner in Checkpointer._in_process for save in owner.in_flight]
            assert all(save.has_owner for save in pending)
        else:
            assert version_in(name) == 2
        assert gc.isenabled() and torch.is_grad_enabled()
        front.save(3, f"{root}/{name}")
        assert version_in(name) == 3
        shutil.rmtree(Path(scratch, name))
        return len(hits)

    front.save(0, f"{root}/first")
    for replaces in (False, True):
        places, path = [], f"{root}/{prepare(replaces)}"
        at_each_line(lambda path=path: front.save(2, path), places.append)
        last_visits = {place[:2]: place for place in places}.values()
        places = sorted({place for place in places if place[2] == 1} | set(last_visits))
        if os.environ.get("INTERRUPTS") != "all":
            places = random.Random(0).sample(places, SAMPLE)
        for place in places:
            try:
                raised += interrupt(place, replaces)
            except BaseException as error:
                raise AssertionError(f"after an interrupt at {place}, with {replaces=}") from error
    return raised
