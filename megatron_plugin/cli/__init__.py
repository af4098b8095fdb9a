"""The `fast-ckpt` command. Each subcommand is a module with `add_arguments(parser)` and `run(arguments)`."""

import argparse
import importlib
import importlib.metadata
import sys
from collections.abc import Sequence

from ..errors import FastCkptError, describe, printable

_COMMANDS = {
    "doctor": "say what FAST_CKPT=1 will do here: the trainers, the settings and what the storage allows",
    "bench": "time our writer and reader beside stock's, on your storage",
    "tune": "search for the best settings on your storage, and write them to a config file",
    "verify": "check every shard of a checkpoint, or of a whole run, against its CRC",
    "inspect": "show a checkpoint's completeness, sizes, tensors and balance across ranks",
    "diff": "show how two checkpoints' tensors differ, however each was sharded",
    "export": "copy a checkpoint or its weights, checked, in its own format or as safetensors",
    "report": "what checkpointing cost a run, from its JSON Lines log",
    "dashboard": "create or update a saved W&B view of the checkpoint metrics",
}
_COULD_NOT_RUN, _INTERRUPTED = 2, 130


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    parser = argparse.ArgumentParser(prog="fast-ckpt", description="Tools of megatron-fast-ckpt.")
    parser.add_argument("--version", action="version", version=f"fast-ckpt {version()}")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        if name in argv[:1]:  # importing torch takes seconds, so only the chosen command is loaded
            module = importlib.import_module(f"{__name__}.{name}")
            module.add_arguments(command)
    arguments = parser.parse_args(argv)
    try:
        return module.run(arguments)
    except (FastCkptError, OSError) as error:
        lines = map(printable, describe(error).split("\n"))  # it may quote a checkpoint or a log
        print("fast-ckpt:", "\n  ".join(lines), file=sys.stderr)
        return _COULD_NOT_RUN
    except KeyboardInterrupt as interrupt:
        for note in getattr(interrupt, "__notes__", ()):
            print("fast-ckpt: interrupted.", printable(note), file=sys.stderr)
        return _INTERRUPTED


def version() -> str:
    try:
        return importlib.metadata.version("megatron-fast-ckpt")
    except importlib.metadata.PackageNotFoundError:
        return "(not installed, so of unknown version)"
