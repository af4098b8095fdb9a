"""Asks of each installed trainer whether it fits, in one process after another."""

import contextlib
import importlib.metadata
import importlib.util
import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from ...config import ENABLE_VARIABLE
from ..terminal import progress_bar
from .catalog import TRAINERS, Trainer
from .masking import masked
from .statuses import ABSENT, CRASHES, FITS, FITS_IN_PART, HANGS

_LONGEST_NOTE = 2000
_KILL_S = 10.0  # A process that waits for a dead mount does not end even then.


def examine(timeout: float, *, has_local_tier: bool) -> list[dict[str, Any]]:
    with progress_bar() as bar:
        tracked = bar.track(TRAINERS, description="Importing the trainers")
        return [examine_one(trainer, timeout, has_local_tier=has_local_tier) for trainer in tracked]


def examine_one(trainer: Trainer, timeout: float, *, has_local_tier: bool = False) -> dict[str, Any]:
    answer: dict[str, Any] = {"status": ABSENT, "notes": []}
    if importlib.util.find_spec(trainer.package.partition(".")[0]):  # A dotted name would be imported.
        with tempfile.TemporaryDirectory(prefix="fast-ckpt-doctor-", ignore_cleanup_errors=True) as scratch:
            answer = _ask(trainer, Path(scratch), timeout, has_local_tier)
    status = answer["status"]
    fits = status in (FITS, FITS_IN_PART)
    notes = [*answer["notes"], *([trainer.note] if fits and trainer.note else [])]
    return {
        "name": trainer.name,
        "version": None if status == ABSENT else answer.get("version") or _installed_version(trainer),
        "status": status,
        "gets": trainer.gets._asdict() if fits else None,
        "notes": [masked(note)[:_LONGEST_NOTE] for note in notes],  # Half a secret would not be recognised.
    }


def _installed_version(trainer: Trainer) -> str | None:
    try:
        return importlib.metadata.version(trainer.distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def _ask(trainer: Trainer, scratch: Path, timeout: float, has_local_tier: bool) -> dict[str, Any]:
    answer_file, output_file = scratch / "answer.json", scratch / "output"
    command = [sys.executable, "-m", f"{__package__}.fitting", trainer.name, str(answer_file)]
    with open(output_file, "wb") as output:
        process = subprocess.Popen(
            [*command, "on" if has_local_tier else "off"],
            cwd=scratch,
            env=_variables(scratch),
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
    code = _wait_and_end(process, timeout)
    answer = json.loads(answer_file.read_text()) if answer_file.exists() else {"doing": "starting Python"}
    if "status" in answer:
        return answer
    if code is None:
        return {"status": HANGS, "notes": [f"It was still {answer['doing']} after {timeout:g} s (--timeout)"]}
    end = f"signal {-code} ({signal.strsignal(-code)})" if code < 0 else f"status {code}"
    lines = masked(output_file.read_text(errors="replace")).strip().splitlines()
    last_lines = [f"Its last output: {line}" for line in lines[-1:]]
    return {"status": CRASHES, "notes": [f"Python ended with {end} while {answer['doing']}", *last_lines]}


def _wait_and_end(process: subprocess.Popen[bytes], timeout: float) -> int | None:
    """Return its status, or None if it hangs. Whatever it has started ends with it."""
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        return None
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(_KILL_S)


def _variables(scratch: Path) -> dict[str, str]:
    """A bad setting must not pass for a trainer that does not fit, and an import's caches must not stay."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(ENABLE_VARIABLE)}
    return inherited | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "TMPDIR": str(scratch),
        "TRITON_CACHE_DIR": str(scratch),
        # A build that we kill would leave its lock there, and every later import would wait for that.
        "TORCH_EXTENSIONS_DIR": str(scratch),
    }
