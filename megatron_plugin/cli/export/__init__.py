"""`fast-ckpt export`: a checked copy of a checkpoint, or of its weights, that appears in one step."""

import argparse
import contextlib
import signal
import threading
from collections.abc import Iterator

from ...config import values
from ...errors import FastCkptError
from ...timing.record import format_bytes
from ..options import typed
from ..source import Source
from ..terminal import progress, say, show_json
from .destination import ExportDestination
from .shards import export_shards
from .whole_tensors import export_safetensors

_MAX_FILE_BYTES = 5 * 10**9


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a checkpoint, or a run, which means its newest")
    parser.add_argument("destination", metavar="DST", help="the directory to make")
    parser.add_argument("--weights-only", action="store_true", help="leave out optimizer and RNG state")
    parser.add_argument(
        "--format", choices=("dcp", "safetensors"), default="dcp", help="dcp, as SRC is, or safetensors"
    )
    parser.add_argument(
        "--max-file-size", type=typed(values.size), metavar="SIZE", help="of a safetensors file; 5GB"
    )
    parser.add_argument("--overwrite", action="store_true", help="replace the checkpoint in DST")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.epilog = "Tensors keep their names. Megatron Bridge converts to Hugging Face's layouts."


def run(arguments: argparse.Namespace) -> int:
    as_safetensors = arguments.format == "safetensors"
    if arguments.max_file_size and not as_safetensors:
        raise FastCkptError("--max-file-size needs --format safetensors")
    source = Source(arguments.source, weights_only=arguments.weights_only)
    destination = ExportDestination(arguments.destination, source, as_safetensors, arguments.overwrite)
    with _sigterm_interrupts(), destination, progress("exporting") as report:
        if as_safetensors:
            export_safetensors(source, destination, report, arguments.max_file_size or _MAX_FILE_BYTES)
        else:
            export_shards(source, destination, report, weights_only=arguments.weights_only)
    if arguments.json:
        show_json(
            {
                "source": source.place.path,
                "destination": destination.checkpoint_path,
                "format": arguments.format,
                "tensors": len(source.index.tensors),
                "bytes": destination.nbytes,
                "left_out": sorted(source.left_out),
                "notes": destination.notes,
            }
        )
        return 0
    if arguments.weights_only:
        say(f"Left out: {', '.join(sorted(source.left_out)) or 'nothing, as it holds only weights'}")
    for note in destination.notes:
        say(note, "yellow")
    what = f"{len(source.index.tensors)} tensor(s), {format_bytes(destination.nbytes)}"
    say(f"Exported {source.place.path} to {destination.checkpoint_path}: {what}", "green")
    return 0


@contextlib.contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    """So that it cleans up as after Ctrl-C."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, previous)
        yield
