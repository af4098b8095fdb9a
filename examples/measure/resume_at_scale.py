"""Measures what a load reads: with replicas, of a large index, and when it reshards. Prints Markdown.

An earlier commit of this checkout takes turns with the current code. It needs root for its nodes and for
CephFS, Python 3.12, megatron-core, and the `cloud` extra.
"""

import argparse
import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from examples.measure.servers import BUCKET, cephfs, minio
from examples.megatron.run_on_cpu import ENVIRONMENT

ROOT = Path(__file__).resolve().parents[2]
TIMES = "\N{MULTIPLICATION SIGN}"
APIS = ("dist_checkpointing.load", "dcp.load")


class Release:
    """Runs jobs with the package that lies in `checkout`."""

    def __init__(self, checkout: Path, cleanup: contextlib.ExitStack) -> None:
        path = os.pathsep.join([str(checkout), *filter(None, [os.environ.get("PYTHONPATH")])])
        server = subprocess.Popen(
            [sys.executable, ROOT / "examples/measure/loading_ranks.py"],
            env=os.environ | ENVIRONMENT | {"PYTHONPATH": path},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        self._server = cleanup.enter_context(server)

    def run(self, function: str, site: dict[str, Any], **arguments: Any) -> list[Any]:
        job = {"ranks": 1, "nodes": False, "mounts": [], "variables": {}} | site
        assert self._server.stdout
        line = json.dumps(job | {"function": function, "arguments": arguments})
        print(line, file=self._server.stdin, flush=True)
        return json.loads(self._server.stdout.readline())


def table(header: list[str], rows: list[list[str]]) -> None:
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    print(lines[0], "|---" * len(header) + "|", *lines[1:], "", sep="\n", flush=True)


def sites(directory: Path) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each one's name, a path there, and its ranks. Its server runs until the next is asked for."""
    yield "Disk, 4 nodes", str(directory / "dense"), {"ranks": 4, "nodes": True}
    yield "Disk, 4 ranks on 1 node", str(directory / "dense"), {"ranks": 4}
    with cephfs(directory / "ceph", mounts := [directory / "client-a", directory / "client-b"]):
        site = {"ranks": 2, "nodes": True, "mounts": list(map(str, mounts))}
        yield "CephFS, 2 nodes", str(mounts[0] / "dense"), site
    with minio(directory, delay_s=0.03) as variables:
        site = {"ranks": 4, "nodes": True, "variables": {k: v for k, v in variables.items() if "AWS_" in k}}
        yield "MinIO with 30 ms, 4 nodes", f"s3://{BUCKET}/dense", site


def replicas(directory: Path, now: Release, before: Release, options: argparse.Namespace) -> None:
    rows, size = [], 0
    for name, path, site in sites(directory):
        now.run("save_dense", site | {"ranks": 1}, path=path, hidden=options.hidden)
        size = size or sum(file.stat().st_size for file in Path(path).iterdir())
        for api in APIS:
            load = {"path": path, "hidden": options.hidden, "api": api, "repeats": options.repeats}
            runs = [release.run("load_replica", site, **load) for release in (now, before)]
            read = [f"{sum(rank['bytes'] for rank in run) / size:.2f}{TIMES}" for run in runs]
            seconds = [f"{max(rank['seconds'] for rank in run):.2f}" for run in runs]
            added = f"{max(rank['added_mib'] for rank in runs[0]):.0f}"
            rows.append([name, f"`{api}`", *(read if "://" not in path else ["", ""]), *seconds, added])
    print(f"Every rank loads all of {size / 1e9:.2f} GB, cold. *Before* is {options.against}.")
    print("The bytes include those that the page cache serves, as it does on one node.\n")
    table(["", "", "Bytes read", "before", "Time", "before", "MiB added"], rows)


def large_index(directory: Path, now: Release, before: Release, options: argparse.Namespace) -> None:
    paths = {"path": str(directory / "many"), "small": str(directory / "few")}
    now.run("save_many", {}, path=paths["path"], keys=options.keys)
    now.run("save_many", {}, path=paths["small"], keys=20)
    size, rows = Path(paths["path"], ".metadata").stat().st_size, []
    for api in APIS:
        for name, release, ranks in (("Now", now, 2), ("Now", now, 20), ("Before", before, 2)):
            _, *others = release.run("load_one_key", {"ranks": ranks}, api=api, **paths)
            read, added = (max(rank[figure] for rank in others) for figure in ("bytes", "added_mib"))
            rows.append([f"`{api}`", f"{name}, {ranks} ranks", f"{read / size:.2%}", f"{added:.0f}"])
    print(f"A rank other than the first wants 64 of {64 * options.keys:,} shards.", end=" ")
    print(f"`.metadata` has {size / 1e6:.0f} MB.\n")
    table(["", "", "All that it reads, over `.metadata`", "MiB added"], rows)


def reshard(directory: Path, now: Release, before: Release, options: argparse.Namespace) -> None:
    load = {"path": str(directory / "dense"), "hidden": options.hidden}
    (new,), (old,) = (release.run("load_an_eighth", {}, **load) for release in (now, before))
    print(
        f"A rank that wants an eighth of the rows of each chunk of 4 MiB or more reads "
        f"{new['bytes'] / new['wanted']:.2f}{TIMES} those bytes, in {new['seconds']:.2f} s. "
        f"Before, it read {old['bytes'] / old['wanted']:.2f}{TIMES}, in {old['seconds']:.2f} s."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, metavar="DIR")
    parser.add_argument("--against", default="22fcc50", metavar="COMMIT", help="what to compare with")
    parser.add_argument("--quick", action="store_true", help="small states, which show only that it works")
    options = parser.parse_args()
    options.hidden, options.keys, options.repeats = (512, 400, 1) if options.quick else (1024, 4096, 3)
    with contextlib.ExitStack() as cleanup:
        directory = Path(cleanup.enter_context(tempfile.TemporaryDirectory(dir=options.directory))).resolve()
        packed = subprocess.check_output(["git", "archive", options.against, "megatron_plugin"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", directory], input=packed, check=True)
        now, before = Release(ROOT, cleanup), Release(directory, cleanup)
        for measure in (replicas, large_index, reshard):
            measure(directory, now, before, options)


if __name__ == "__main__":
    main()
