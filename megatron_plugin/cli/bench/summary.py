"""Ratios between the rows of one run, and the tables that show them."""

import sys
from typing import Any

from rich.console import Console
from rich.markup import escape
from rich.table import Table

from ...errors import printable
from ...timing.record import format_bytes
from .floors import NAME as FLOOR
from .limits import BARE_TRANSFER
from .single_files import SAFETENSORS, ZIP

_WIDTH_OF_A_PIPE = 200
_RATIO_LABELS = {
    "save_vs_stock": "save: times as fast as stock",
    "save_vs_best_stock": "save: times as fast as stock at its best thread count",
    "first_save_vs_stock": "first save: times as fast as stock's",
    "first_save_vs_best_stock": "first save: times as fast as stock's at its best thread count",
    "save_vs_torch_checkpointing": "save: times as fast as torch-checkpointing at its best",
    "save_vs_s3torchconnector": "save: times as fast as s3torchconnector at its best",
    "save_vs_fast_persist": "save: times as fast as DeepSpeed FastPersist",
    "save_over_device_limit": "save: time over the device limit",
    "save_over_cpu_floor": "save: time over the CPU floor",
    "save_over_limit": "save: time over the limit (the longer one, or the bare transfer)",
    "stock_over_device_limit": "stock's time over the device limit (the most that any writer can gain)",
    "stall_over_one_copy": "async: stall over one copy",
    "first_stall_over_later": "async: the first stall, with memory prepared, over a later one",
    "stall_vs_best_peer": "async: the best peer's stall over ours",
    "durable_vs_best_peer": "async: times as soon durable as the best peer",
    "busy_durable_vs_best_peer": "async: the same beside a busy loop",
    "busy_loop_rate": "async: share of its rate that the busy loop keeps",
    "local_stall_over_async": "local: a replicated save's stall over a plain async save's",
    "local_copy_over_bare_tcp": "local: the peer copy's time over a bare TCP copy's",
    "local_save_over_bare_tcp": "local: the whole replicated save's time over a bare TCP copy's",
    "local_memory_over_async": "local: a replicated save's added memory over a plain async save's",
    "switch_over_save_and_time": "switch: dist_checkpointing.save's time over save_and_time's",
    "switch_vs_dcp_save": "switch: dcp.save, times as fast as stock's",
    "switch_stall_over_tuned": "switch: dcp.async_save's stall over stock's tuned one",
    "switch_durable_vs_tuned": "switch: dcp.async_save, times as soon durable as stock's tuned one",
    "cold_load_vs_stock": "cold load: times as fast as stock",
    "cold_load_over_device_limit": "cold load: time over the device limit",
    "cold_load_over_cpu_floor": "cold load: time over the CPU floor",
    "cold_load_over_limit": "cold load: time over the limit (the longer one, or the bare transfer)",
    "strategy_load_over_flag": "cold load: FastLoadStrategy in dist_checkpointing.load, time over the flag's",
    "strategy_load_vs_stock": "cold load: the same, times as fast as stock",
    "cold_load_vs_s3torchconnector": "cold load: times as fast as s3torchconnector",
    "warm_load_vs_stock": "warm load: times as fast as stock",
    "file_vs_lightning": "single file: times as fast as TorchCheckpointIO",
    "file_vs_torch_save": "single file: times as fast as torch.save",
    "file_vs_fast_persist": "single file: times as fast as DeepSpeed FastPersist",
    "file_over_limit": "single file: time over the limit",
    "safetensors_vs_library": "safetensors: times as fast as the library",
    "safetensors_over_limit": "safetensors: time over the limit",
    "file_load_vs_torch_load": "single file, checked load: times as fast as torch.load",
    "file_load_over_limit": "single file, checked load: time over the limit",
    "safetensors_load_vs_library": "safetensors, checked load: times as fast as the library",
    "safetensors_load_over_limit": "safetensors, checked load: time over the limit",
    "memory_over_staging_limit": "the most memory that one call of ours added, over staging_limit",
}


def ratios(rows: list[dict[str, Any]], staging_limit: int) -> dict[str, float]:
    done = {(row["group"], row["name"]): row for row in rows if "failed" not in row}

    def figure(group: str, name: str, key: str = "seconds", when: str = "later") -> float | None:
        return done[group, name][when].get(key) if (group, name) in done else None

    def best(
        group: str, prefixes: tuple[str, ...], key: str = "seconds", when: str = "later"
    ) -> float | None:
        found = [
            row[when][key] for (g, name), row in done.items() if g == group and name.startswith(prefixes)
        ]
        return min(found, default=None)

    def limit(group: str) -> float | None:
        found = figure(group, "device limit"), best(group, (FLOOR,))
        return best(group, (BARE_TRANSFER,)) or max(filter(None, found), default=None)

    our_memory = [
        row["later"].get("added_memory", 0)
        for (group, name), row in done.items()
        if name.startswith("ours") and group != "file load"  # Its memory is the tensors that it returns.
    ]

    load, alone = figure("cold load", "ours"), figure("cold load", "ours, strategy alone")
    first, async_peers = figure("save", "ours", when="first"), ("dcp", "Megatron", "torch-checkpointing")
    ours, busy = figure("save", "ours"), "ours, beside a busy loop"
    best_peer, lost = best("async", async_peers, "durable_s"), figure("async", busy, "loop_rate_lost")
    switched, tuned = "switch: dcp.async_save", "dcp.async_save, tuned"
    plain, replicated = "ours, async save", "ours, replicated async save"
    bare = figure("local", "bare TCP copy")
    quotients = {
        "save_vs_stock": (figure("save", "stock"), ours),
        "save_vs_best_stock": (best("save", ("stock",)), ours),
        "first_save_vs_stock": (figure("save", "stock", when="first"), first),
        "first_save_vs_best_stock": (best("save", ("stock",), when="first"), first),
        "save_vs_torch_checkpointing": (best("save", ("torch-checkpointing",)), ours),
        "save_vs_s3torchconnector": (best("save", ("s3torchconnector",)), ours),
        "save_vs_fast_persist": (figure("save", "DeepSpeed FastPersist"), ours),
        "save_over_device_limit": (ours, figure("save", "device limit")),
        "save_over_cpu_floor": (ours, best("save", (FLOOR,))),
        "save_over_limit": (ours, limit("save")),
        "stock_over_device_limit": (figure("save", "stock"), figure("save", "device limit")),
        "stall_over_one_copy": (figure("async", "ours"), figure("async", "one copy")),
        "first_stall_over_later": (figure("async", "ours", when="first"), figure("async", "ours")),
        "stall_vs_best_peer": (best("async", async_peers), figure("async", "ours")),
        "durable_vs_best_peer": (best_peer, figure("async", "ours", "durable_s")),
        "busy_durable_vs_best_peer": (best_peer, figure("async", busy, "durable_s")),
        "busy_loop_rate": (None if lost is None else 1 - lost, 1.0),
        "local_stall_over_async": (figure("local", replicated), figure("local", plain)),
        "local_copy_over_bare_tcp": (figure("local", "ours, peer copy alone"), bare),
        "local_save_over_bare_tcp": (figure("local", replicated, "durable_s"), bare),
        "local_memory_over_async": (
            figure("local", replicated, "added_memory"),
            figure("local", plain, "added_memory"),
        ),
        "switch_over_save_and_time": (figure("save", "switch: dist_checkpointing.save"), ours),
        "switch_vs_dcp_save": (figure("save", "dcp.save"), figure("save", "switch: dcp.save")),
        "switch_stall_over_tuned": (figure("async", switched), figure("async", tuned)),
        "switch_durable_vs_tuned": (
            figure("async", tuned, "durable_s"),
            figure("async", switched, "durable_s"),
        ),
        "cold_load_vs_stock": (figure("cold load", "stock"), load),
        "cold_load_over_device_limit": (load, figure("cold load", "device limit")),
        "cold_load_over_cpu_floor": (load, best("cold load", (FLOOR,))),
        "cold_load_over_limit": (load, limit("cold load")),
        "strategy_load_over_flag": (alone, load),
        "strategy_load_vs_stock": (figure("cold load", "stock"), alone),
        "cold_load_vs_s3torchconnector": (figure("cold load", "s3torchconnector"), load),
        "warm_load_vs_stock": (figure("warm load", "stock"), figure("warm load", "ours")),
        "file_vs_lightning": (figure("file", "TorchCheckpointIO"), figure("file", "ours")),
        "file_vs_torch_save": (figure("file", "torch.save"), figure("file", ZIP)),
        "file_vs_fast_persist": (figure("file", "DeepSpeed FastPersist"), figure("file", ZIP)),
        "file_over_limit": (figure("file", ZIP), limit("file")),
        "safetensors_vs_library": (figure("file", "safetensors"), figure("file", SAFETENSORS)),
        "safetensors_over_limit": (figure("file", SAFETENSORS), limit("file")),
        "file_load_vs_torch_load": (figure("file load", "torch.load"), figure("file load", ZIP)),
        "file_load_over_limit": (figure("file load", ZIP), limit("file load")),
        "safetensors_load_vs_library": (figure("file load", "safetensors"), figure("file load", SAFETENSORS)),
        "safetensors_load_over_limit": (figure("file load", SAFETENSORS), limit("file load")),
        "memory_over_staging_limit": (max(our_memory, default=None), staging_limit),
    }
    return {name: above / below for name, (above, below) in quotients.items() if above and below}


def show(report: dict[str, Any]) -> None:
    console = Console(highlight=False, width=None if sys.stdout.isatty() else _WIDTH_OF_A_PIPE)
    for name in ("ours", "stock", "machine"):
        console.print(f"{name}: {report[name]}", markup=False)
    console.print(f"staging_limit: {report['staging_limit'] >> 20} MiB")
    for name, state in report["states"].items():
        title = f"{name}: {state['shards']:,} shards, {format_bytes(state['bytes'])}"
        table = Table(title=title, title_justify="left", box=None)
        for heading in ("", "", "first s", "later s", "durable s", "GB/s", "+MiB"):
            table.add_column(heading, justify="right" if heading else "left")
        notes = [f"{peer['group']}: {peer['name']} is absent: {peer['reason']}" for peer in state["absent"]]
        groups = [row["group"] for row in state["rows"]]
        for row in sorted(state["rows"], key=lambda row: groups.index(row["group"])):
            if "failed" in row:
                notes.append(f"{row['group']}: {row['name']} did not run: {printable(row['failed'])}")
                continue
            later = row["later"]
            durable = later.get("durable_s")
            table.add_row(
                row["group"],
                escape(row["name"]),
                f"{row['first']['seconds']:.3f}",
                f"{later['seconds']:.3f}",
                f"{durable:.3f}" if durable else "",
                f"{state['bytes'] / 1e9 / (durable or later['seconds']):.2f}",
                f"{later['added_memory'] / 2**20:.0f}" if "added_memory" in later else "",
            )
            if "longest_gap_s" in later:
                notes.append(f"{later['longest_gap_s'] * 1000:6.1f} ms  async: the busy loop's longest gap")
        console.print()
        console.print(table)
        for line in [f"{value:9.2f}  {_RATIO_LABELS[key]}" for key, value in state["ratios"].items()] + notes:
            console.print(line, markup=False, soft_wrap=True)
    fewer = f" (the peers: of {report['peer_repeats']})" * (report["peer_repeats"] != report["repeats"])
    console.print(
        f"\nLater: the median of {report['repeats']} after the first{fewer}. Every write is durable."
    )
    rows = [row for state in report["states"].values() for row in state["rows"] if row["name"] == "ours"]
    if any(row["checked"] and row["group"] in ("save", "async") for row in rows):
        reader = "The stock loader" if report["read_back"] == "stock" else "Our loader"
        console.print(f"{reader} read our checkpoints back with equal values.")
