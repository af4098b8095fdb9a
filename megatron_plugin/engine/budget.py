"""This rank's share of the node: how many threads, files and bytes of memory saving may use."""

import contextlib
import math
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..config import FastCkptConfig
from ..stores.base import Storage, Target
from ..util.notices import logger

_CGROUP_ROOT = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")
_LOCAL_RANK_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_STEP_TASKS_PER_NODE",
    "SLURM_NTASKS_PER_NODE",
)
# Writes in flight per rank and per node. Writers mostly wait, and longest for a network.
_QUEUE_DEPTH = {
    Storage.LOCAL: (8, 32),
    Storage.NETWORK: (16, 64),
    Storage.UNKNOWN: (8, 32),
    Storage.PEER: (8, 32),
}
_WRITERS_PER_CPU = 4
_MIN_BUFFERED_FILE_BYTES = 32 << 20
_MIN_DIRECT_FILE_BYTES = 1 << 30
_MAX_DIRECT_FILES = 4
# For a launcher that sets no variable, as Lightning's own.
assumed_local_ranks = 1
# By host name, among all ranks of the job and among some of them. They are 0 until they were counted.
counted_in_job = counted_in_group = 0


class Threads(NamedTuple):
    writers: int
    intra_op: int


def local_ranks() -> int:
    """The ranks on this node. Variables are only a first guess: Ray sets none, or passes on Slurm's."""
    return counted_in_job or max(counted_in_group, _announced_ranks())


def _announced_ranks() -> int:
    for variable in _LOCAL_RANK_VARIABLES:
        if match := re.match(r"[1-9]\d*", os.environ.get(variable, "")):  # Slurm writes `8(x4)`
            return int(match[0])
    return assumed_local_ranks


def cpu_share() -> tuple[int, int]:
    """The CPUs that this rank may run on, and the number of ranks that share them."""
    cpus, ranks = len(os.sched_getaffinity(0)), local_ranks()
    try:
        launcher_cpus = max(cpus, len(os.sched_getaffinity(os.getppid())))
    except OSError:
        launcher_cpus = cpus
    # A rank that is pinned to part of its launcher's CPUs has had its division already.
    sharing = math.ceil(ranks * cpus / launcher_cpus)
    quota = min(_cpu_quotas(), default=math.inf)
    return (max(1, int(quota)), ranks) if quota / ranks < cpus / sharing else (cpus, sharing)


def threads(config: FastCkptConfig, storage: Storage) -> Threads:
    cpus, ranks = cpu_share()
    if storage is Storage.MEMORY:  # nothing to wait for: a writer is a busy CPU
        automatic = min(8, max(2, int(cpus * config.cpu_fraction) // ranks))
    elif storage is Storage.OBJECT:  # a request waits far longer than it computes
        automatic = max(4, min(16, 128 // local_ranks()))
    else:
        per_rank, per_node = _QUEUE_DEPTH[storage]
        automatic = max(2, min(per_rank, per_node // local_ranks(), _WRITERS_PER_CPU * cpus // ranks))
    writers = config.writers or automatic
    intra_op = config.intra_op_parallelism or max(1, int(cpus * config.cpu_fraction) // ranks // writers)
    logger.debug(
        "threads: cpus=%d cpu_fraction=%g local_ranks=%d storage=%s -> writers=%d intra_op_parallelism=%d",
        *(cpus, config.cpu_fraction, ranks, storage.name.lower(), writers, intra_op),
    )
    return Threads(writers, intra_op)


def file_count(config: FastCkptConfig, target: Target, writers: int, nbytes: int) -> int:
    if config.files_per_rank:
        return config.files_per_rank
    if target.storage is Storage.OBJECT:  # its parts go up side by side
        return 1
    if target.in_order:  # a file takes one write at a time
        return max(1, min(writers, nbytes // _MIN_BUFFERED_FILE_BYTES))
    # One file may sit on one storage target, so a large rank writes several.
    return max(1, min(_MAX_DIRECT_FILES, math.ceil(nbytes / _MIN_DIRECT_FILE_BYTES)))


def staging_limit(config: FastCkptConfig, set_aside: int = 0) -> int:
    """Unless set, half of the free memory that is not set aside, shared among the node's ranks."""
    if config.staging_limit is not None:
        return config.staging_limit
    return max(0, free_memory() - set_aside) // 2 // local_ranks()


def free_memory() -> int:
    """The bytes that the node has free, or that this job's control group still allows if that is less."""
    return min([_field(Path("/proc/meminfo"), "MemAvailable:") * 1024 or 1 << 30, *_cgroup_free_memory()])


def _cgroups(controller: str) -> Iterator[Path]:
    """This process's control groups and their ancestors, for cgroup v1 and v2."""
    with contextlib.suppress(OSError):
        for line in _OWN_CGROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                group = Path(path.lstrip("/"))
                yield from (_CGROUP_ROOT / controllers / part for part in (group, *group.parents))


def _numbers(*paths: Path) -> list[int]:
    """The numbers in these files, or none if one is missing or says `max`."""
    try:
        return [int(word) for path in paths for word in path.read_text().split()]
    except (OSError, ValueError):
        return []


def _field(path: Path, name: str) -> int:
    with contextlib.suppress(OSError):
        if match := re.search(rf"^{name}\s+(\d+)", path.read_text(), re.MULTILINE):
            return int(match[1])
    return 0


def _cpu_quotas() -> Iterator[float]:
    for group in _cgroups("cpu"):
        limit = _numbers(group / "cpu.max") or _numbers(
            group / "cpu.cfs_quota_us", group / "cpu.cfs_period_us"
        )
        if limit and limit[0] > 0:
            yield limit[0] / limit[1]


def _cgroup_free_memory() -> Iterator[int]:
    for group in _cgroups("memory"):
        v2 = _numbers(group / "memory.max", group / "memory.current")
        if usage := v2 or _numbers(group / "memory.limit_in_bytes", group / "memory.usage_in_bytes"):
            reclaimable = _field(group / "memory.stat", "inactive_file" if v2 else "total_inactive_file")
            yield usage[0] - usage[1] + reclaimable
