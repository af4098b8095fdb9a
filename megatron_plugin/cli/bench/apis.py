"""Ours and stock's behind one interface: through Megatron where it is installed, else through plain DCP."""

import dataclasses
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed.checkpoint as dcp

from ...config import FastCkptConfig
from ...dcp.reader import FastReader
from ...dcp.writer import FastWriter
from .contender import State, blank

Action = Callable[[], Any]


class PlainDcp:
    """Each method prepares a call, and returns it."""

    ours = "dcp.save with FastWriter"
    stock = "dcp.save with FileSystemWriter"

    def __init__(self, config: FastCkptConfig, stock_reads_back: bool = True) -> None:
        self.config, self.stock_reads_back = config, stock_reads_back

    def saver(self, state: State) -> Callable[[str], Action]:
        return lambda directory: lambda: dcp.save(state, storage_writer=FastWriter(directory, self.config))

    def stock_saver(self, state: State, threads: int | None) -> Callable[[str], Action]:
        def ready(directory: str) -> Action:
            return lambda: dcp.save(
                state, storage_writer=dcp.FileSystemWriter(directory, thread_count=threads or 1)
            )

        return ready

    def loaders(self) -> dict[str, Callable[[State, str], Action]]:
        return {"ours": self.fast_dcp_load, "stock": self.stock_load}

    def fast_dcp_load(self, state: State, directory: str) -> Action:
        return lambda: dcp.load(state, storage_reader=FastReader(directory, self.config))

    def stock_load(self, state: State, directory: str) -> Action:
        return lambda: dcp.load(state, storage_reader=dcp.FileSystemReader(directory))

    def read_back(self, state: State, directory: str) -> State:
        load = self.stock_load if self.stock_reads_back else self.fast_dcp_load
        load(targets := blank(state), directory)()
        return targets


class Megatron(PlainDcp):
    def __init__(self, config: FastCkptConfig, stock_reads_back: bool = True) -> None:
        from ...mcore import compat, load, save, timed

        super().__init__(dataclasses.replace(config, log_file=os.devnull), stock_reads_back)
        self.compat, self._load, self._save, self._timed = compat, load, save, timed
        version = f"megatron-core {'.'.join(map(str, compat.VERSION))}"
        self.ours = f"save_and_time on {version}"
        self._stock_runs = compat.VERSION >= (0, 20) or has_current_device()
        self.stock = (
            f"dist_checkpointing.save of {version}"
            if self._stock_runs
            else f"{self.stock}, as {version} needs a GPU"
        )

    def sharded(self, state: State) -> dict[str, Any]:
        wrap = self.compat.mapping.ShardedTensor.from_rank_offsets
        return {key: wrap(key, tensor) for key, tensor in state.items()}

    def strategy(self) -> Any:
        return self._save.FastSaveStrategy(self.config)

    def saver(self, state: State) -> Callable[[str], Action]:
        strategy = self.strategy()

        def ready(directory: str) -> Action:
            sharded = self.sharded(state)
            return lambda: self._timed.save_and_time(sharded, directory, step=0, strategy=strategy)

        return ready

    def async_save(self, state: State, directory: str, strategy: Any) -> Action:
        sharded = self.sharded(state)
        return lambda: self._timed.async_save_and_time(sharded, directory, step=0, strategy=strategy)

    def stock_saver(self, state: State, threads: int | None) -> Callable[[str], Action]:
        if not self._stock_runs:
            return super().stock_saver(state, threads)
        strategy = self.compat.StockSaveStrategy(
            "torch_dist", 1, **({"thread_count": threads} if threads else {})
        )

        def ready(directory: str) -> Action:
            sharded = self.sharded(state)
            return lambda: self.compat.dist_checkpointing.save(sharded, directory, strategy)

        return ready

    def loaders(self) -> dict[str, Callable[[State, str], Action]]:
        def as_the_flag(state: State, directory: str) -> Action:
            sharded = self.sharded(state)
            return lambda: self._load.load_checked(
                sharded, directory, self._load.FastLoadStrategy(self.config)
            )

        def strategy_alone(state: State, directory: str) -> Action:
            sharded, strategy = self.sharded(state), self._load.FastLoadStrategy(self.config)
            return lambda: self.compat.dist_checkpointing.load(sharded, directory, strategy)

        return {"ours": as_the_flag, "ours, strategy alone": strategy_alone, "stock": self.stock_load}

    def stock_load(self, state: State, directory: str) -> Action:
        sharded = self.sharded(state)
        return lambda: self.compat.dist_checkpointing.load(
            sharded, directory, self.compat.StockLoadStrategy()
        )


def has_current_device() -> bool:
    """Megatron before 0.20 and NVRx ask for it even when every tensor is on the CPU."""
    try:
        torch.cuda.current_device()
    except (AssertionError, RuntimeError):
        return False
    return True


def is_installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:
        return False


def best_available(config: FastCkptConfig, stock_reads_back: bool) -> PlainDcp:
    kind = Megatron if is_installed("megatron.core") else PlainDcp
    return kind(config, stock_reads_back)
