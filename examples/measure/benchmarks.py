"""Runs every measurement of docs/benchmarks.md, one after another, and rewrites its figures.

`make benchmarks` installs the environments and then runs this. Only a run of all sections at full size
rewrites the page. Every run leaves its own version of the page, and its raw output, in build/benchmarks/.
"""

import argparse
import os
import shutil
import signal
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping
from pathlib import Path

from examples.measure import markdown
from examples.measure.launcher import ROOT, Launcher
from examples.measure.sections import SECTIONS

PAGE = ROOT / "docs/benchmarks.md"


def measure(
    sections: Mapping[str, Callable[[Launcher], str]], page: Path, output: Path, options: argparse.Namespace
) -> list[str]:
    """Return the names of the sections that failed."""
    blocks, failed = dict[str, str](), list[str]()
    for name in options.only or sections:
        shutil.rmtree(output / name, ignore_errors=True)
        (output / name).mkdir(parents=True)
        started = time.monotonic()
        with tempfile.TemporaryDirectory(dir=options.directory, ignore_cleanup_errors=True) as scratch:
            launcher = Launcher(Path(scratch).resolve(), output / name, options.quick)
            try:
                blocks[name] = sections[name](launcher)
            except Exception:
                blocks[name] = "This measurement failed."
                launcher.problems.append(traceback.format_exc())
        os.sync()  # The next section must not pay for this one's deletions.
        print(f"\n{name}: {time.monotonic() - started:.0f} s", blocks[name], *launcher.problems, sep="\n")
        sys.stdout.flush()
        if launcher.problems:
            failed.append(name)
        # Writing after each section keeps the figures of a run that is interrupted.
        text = markdown.fill(page.read_text(), blocks)
        (output / page.name).write_text(text)
        if not options.only and not options.quick:
            page.write_text(text)
    return failed


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument(
        "--only", nargs="+", choices=SECTIONS, metavar="SECTION", help=f"any of {', '.join(SECTIONS)}"
    )
    parser.add_argument(
        "--quick", action="store_true", help="small states: shows that it works, not how fast"
    )
    parser.add_argument("--directory", type=Path, default=ROOT / "build", help="on the disk to measure")
    options = parser.parse_args()
    options.directory.mkdir(parents=True, exist_ok=True)
    # Servers are stopped and mounts removed while an interrupt unwinds.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.default_int_handler)
    started = time.monotonic()
    failed = measure(SECTIONS, PAGE, ROOT / "build/benchmarks", options)
    print(f"\nIn all: {(time.monotonic() - started) / 60:.1f} minutes")
    if failed:
        sys.exit(f"These sections failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
