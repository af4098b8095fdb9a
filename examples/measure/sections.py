"""What each block of docs/benchmarks.md runs, and the Markdown that it makes of the result."""

import itertools
import os
import platform
import re
import tempfile
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path

from examples.measure import results, servers
from examples.measure.launcher import Launcher
from examples.measure.markdown import seconds, table
from examples.measure.results import StateResult
from megatron_plugin.stores.filesystems import filesystem_of

_DELAY_MS = 30
_SAVE_STALL_LOAD = {
    "save": ("save", "save_over_limit", "save_vs_stock"),
    "async stall": ("async", "stall_over_one_copy", None),
    "cold load": ("cold load", "cold_load_over_limit", "cold_load_vs_stock"),
}
_BUCKET_PARTS = {
    "save": ("save", "save", "save_vs_s3torchconnector"),
    "cold-load": ("load", "cold load", "cold_load_vs_s3torchconnector"),
}
_STOCK_THREADS = ("stock", "stock, 2 threads", "stock, 4 threads", "stock, 8 threads")
_TORCH_CHECKPOINTING = ("torch-checkpointing", "torch-checkpointing, 4 threads")
_CONNECTOR = ("s3torchconnector", "s3torchconnector, 4 threads")


def _bench(
    launcher: Launcher,
    environment: str,
    where: str | Path,
    options: str,
    *,
    repeats: tuple[int, int],
    variables: Mapping[str, str] = os.environ,
) -> list[StateResult]:
    """`repeats` are those of ours and the limits, and those of everyone else."""
    ours, peers = (1, 1) if launcher.quick else repeats
    options += f" --json --read-back ours --repeats {ours} --peer-repeats {peers}"
    if launcher.quick:
        options += " --quick"
    # NVRx asks for a GPU although every tensor is on the CPU.
    command = (
        ["examples.measure.bench_without_gpu"] if "nvrx" in options else ["megatron_plugin.cli", "bench"]
    )
    printed = launcher.run(environment, *command, where, *options.split(), variables=variables)
    states = results.parse(printed)
    launcher.problems += [problem for state in states for problem in state.problems]
    return states


def _small(launcher: Launcher, beside: str = "none") -> str:
    return f"--states {beside} --size {'40MB' if launcher.quick else '400MB'}"


def _counted(repeats: tuple[int, int]) -> str:
    ours, peers = repeats
    return f"Runs after the first: {ours}" + ("." if ours == peers else f", and {peers} for the competitors.")


def _against_limits(states: list[StateResult], parts: list[str], *, with_stock: bool) -> str:
    rows = []
    for state in states:
        for part in parts:
            group, over_limit, over_stock = _SAVE_STALL_LOAD[part]
            limit = seconds(state.later_s(group, "ours") / state.ratios[over_limit])
            row = [f"{state.label}, {part}", state.with_first(group, "ours"), limit, state.ratio(over_limit)]
            if with_stock:
                row += [state.with_first(group, "stock"), state.ratio(over_stock)] if over_stock else ["", ""]
            rows.append(row)
    heading = ["", "Ours (first)", "The limit", "Over the limit"]
    return table([*heading, "Stock (first)", "Times as fast"] if with_stock else heading, rows)


def hardware(launcher: Launcher) -> str:
    cpuinfo = Path("/proc/cpuinfo").read_text()
    kind = "virtual machine" if " hypervisor" in cpuinfo else "machine"
    model = re.search(r"model name\s*: (.*)", cpuinfo)
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return (
        f"One {kind} with {len(os.sched_getaffinity(0))} CPUs ({model[1] if model else platform.machine()}), "
        f"{memory / 2**30:.1f} GiB of memory and a disk with {filesystem_of(str(launcher.scratch))}.\n"
        f"Unless stated, torch {version('torch')} and megatron-core {version('megatron-core')}."
    )


def disk(launcher: Launcher) -> str:
    options, repeats = "--parts save,async,cold-load --contenders ours,limits,stock", (2, 1)
    dense, moe = states = _bench(launcher, "training", launcher.scratch, options, repeats=repeats)
    writes = dense.nbytes / 1e9 / dense.later_s("save", "device limit")
    reads = dense.nbytes / 1e9 / dense.later_s("cold load", "device limit")
    return (
        f"{_against_limits(states, list(_SAVE_STALL_LOAD), with_stock=True)}\n\n"
        f"The disk writes {writes:.1f} GB/s and reads {reads:.1f} GB/s. Our save adds "
        f"{dense.added_mib('save', 'ours')} MiB of memory for `dense`, "
        f"and {moe.added_mib('save', 'ours')} MiB for `moe`.\n{_counted(repeats)}"
    )


def ram_disk(launcher: Launcher) -> str:
    options, repeats = "--parts save,async,cold-load --contenders ours,limits", (2, 2)
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        states = _bench(launcher, "training", directory, options, repeats=repeats)
    return f"{_against_limits(states, list(_SAVE_STALL_LOAD), with_stock=False)}\n\n{_counted(repeats)}"


def cephfs(launcher: Launcher) -> str:
    options, repeats = f"{_small(launcher)} --parts save,cold-load --contenders ours,limits,stock", (1, 1)
    with servers.cephfs(launcher.scratch / "ceph", [mount := launcher.scratch / "client"]):
        states = _bench(launcher, "training", mount, options, repeats=repeats)
    return f"{_against_limits(states, ['save', 'cold load'], with_stock=True)}\n\n{_counted(repeats)}"


def peers(launcher: Launcher) -> str:
    contenders = "ours,switch,stock,stock-threads,torch-checkpointing,dcp-async,nvrx"
    options, repeats = f"{_small(launcher)} --parts save,async --contenders {contenders}", (1, 1)
    (state,) = _bench(launcher, "peers", launcher.scratch, options, repeats=repeats)
    saves = {
        "**Ours**": ["ours"],
        "**`dist_checkpointing.save` with the switch**": ["switch: dist_checkpointing.save"],
        "**`dcp.save` with the switch**": ["switch: dcp.save"],
        "Stock": ["stock"],
        "Stock at its best thread count": _STOCK_THREADS,
        "`dcp.save`": ["dcp.save"],
        "torch-checkpointing at its best": _TORCH_CHECKPOINTING,
    }
    async_saves = {
        "**Ours, async**": ["ours"],
        "**`dcp.async_save` with the switch**": ["switch: dcp.async_save"],
        "Stock, async with NVRx": ["Megatron with NVRx"],
        "`dcp.async_save`": ["dcp.async_save"],
        "`dcp.async_save`, tuned": ["dcp.async_save, tuned"],
        "torch-checkpointing, async": _TORCH_CHECKPOINTING,
    }
    # Earlier contenders have warmed the process, so no first run is shown.
    rows = [[label, *[state.later("save", *names)] * 2] for label, names in saves.items()]
    rows += [
        [label, state.later("async", *names), state.later("async", *names, key="durable_s")]
        for label, names in async_saves.items()
    ]
    return f"{table([f'A save of {state.label}', 'Blocked', 'Until durable'], rows)}\n\n{_counted(repeats)}"


def switch(launcher: Launcher) -> str:
    """This has a process of its own, so that the switch has seen no state before its first save."""
    options, repeats = "--states dense --parts async --contenders switch,dcp-async", (1, 1)
    (state,) = _bench(launcher, "training", launcher.scratch, options, repeats=repeats)
    names = {
        "**With the switch**": "switch: dcp.async_save",
        "Stock": "dcp.async_save",
        "Stock, tuned": "dcp.async_save, tuned",
    }
    rows = [
        [
            label,
            state.first("async", name),
            state.later("async", name),
            state.later("async", name, key="durable_s"),
        ]
        for label, name in names.items()
    ]
    heading = [f"`dcp.async_save` of {state.label}", "First: blocked", "Later: blocked", "until durable"]
    return f"{table(heading, rows)}\n\n{_counted(repeats)}"


def files(launcher: Launcher) -> str:
    contenders = "ours,torch.save,fastpersist,lightning,safetensors"
    options, repeats = f"{_small(launcher)} --parts file,file-load --contenders {contenders}", (2, 2)
    (state,) = _bench(launcher, "trainers", launcher.scratch, options, repeats=repeats)
    names = {
        "**Ours, `torch.save`'s zip**": ("ours", "ours"),
        "`torch.save`, `torch.load`": ("torch.save", "torch.load"),
        "DeepSpeed's FastPersist": ("DeepSpeed FastPersist", None),
        "Lightning's `TorchCheckpointIO`": ("TorchCheckpointIO", None),
        "**Ours, safetensors**": ("ours, safetensors", "ours, safetensors"),
        "The safetensors library": ("safetensors", "safetensors"),
    }
    rows = [
        [label, state.later("file", save), state.later("file load", load) if load else ""]
        for label, (save, load) in names.items()
    ]
    return f"{table([f'One file of {state.label}', 'Save', 'Cold load'], rows)}\n\n{_counted(repeats)}"


def trainers(launcher: Launcher) -> str:
    sizes = "--saves 2 --layers 2 --pause 0" if launcher.quick else "--saves 3 --layers 3 --pause 1"
    options = f"--rounds 1 --modes stock switch {sizes}"
    return launcher.run("trainers", "examples.measure.real_trainers", launcher.scratch, *options.split())


def bucket(launcher: Launcher) -> str:
    rows, repeats, url = [], (2, 1), f"s3://{servers.BUCKET}/run"
    # MinIO takes so long over each save of `dense` that only its load is measured.
    for delay_ms, states, parts in (
        (0, _small(launcher), ["save", "cold-load"]),
        (_DELAY_MS, _small(launcher, beside="moe"), ["save", "cold-load"]),
        (_DELAY_MS, "--states dense", ["cold-load"]),
    ):
        options = f"{states} --parts {','.join(parts)} --contenders ours,s3torchconnector"
        with servers.minio(launcher.scratch, delay_ms / 1000) as variables:
            found = _bench(launcher, "cloud-peers", url, options, repeats=repeats, variables=variables)
        for state, part in itertools.product(found, parts):
            label, group, ratio = _BUCKET_PARTS[part]
            times = [state.later(group, "ours"), state.later(group, *_CONNECTOR)]
            rows.append([f"{delay_ms} ms", f"{state.label}, {label}", *times, state.ratio(ratio)])
    heading = ["Delay", "", "Ours", "s3torchconnector", "Times as fast"]
    return f"{table(heading, rows)}\n\n{_counted(repeats)}"


def resume_at_scale(launcher: Launcher) -> str:
    options = ["--quick"] if launcher.quick else []
    return launcher.run("cloud", "examples.measure.resume_at_scale", launcher.scratch, *options)


def resume_check(launcher: Launcher) -> str:
    return launcher.run("training", "examples.measure.resume_check", launcher.scratch)


def slow_storage(launcher: Launcher) -> str:
    return launcher.run("bridge", "examples.measure.slow_storage", launcher.scratch)


def slow_storage_nemo2(launcher: Launcher) -> str:
    return launcher.run("nemo2", "examples.measure.slow_storage", launcher.scratch, "--trainers", "nemo2")


# They run in this order. What matters most comes first, in case the run is cut short.
SECTIONS: dict[str, Callable[[Launcher], str]] = {
    section.__name__.replace("_", "-"): section
    for section in (
        *(hardware, disk, ram_disk, switch, cephfs, resume_at_scale, slow_storage, slow_storage_nemo2),
        *(resume_check, bucket, peers, files, trainers),
    )
}
