"""`fast-ckpt export`: a checked copy of a checkpoint, or of its weights, that appears in one step.

Other files of the checkpoint, such as a tokenizer, are copied unchecked, and `--overwrite` replaces them
one by one just before the commit. Megatron's `integrity.json` is left out if the files change. SRC and DST
must not lie inside each other. `--weights-only` edits Megatron's common state and Lightning's `meta.pt`
without running their pickles, and counts any key that it does not know as a weight. Safetensors files that
replace others get a tag in their names, so readers must follow the index. They can't hold pickled objects,
which are left out, or `complex128`, sparse and wrapped tensors, which are refused.
"""

import argparse
import contextlib
import signal
import threading
from collections.abc import Iterator

import torch

from ...config import values
from ...errors import FastCkptError
from ...timing.record import format_bytes
from ..contents import Contents
from ..options import typed
from ..terminal import progress, say, show_json
from .destination import ExportDestination
from .model_config import read_config
from .model_fit import misfit_warnings
from .selection import left_out_notes, select_tensors
from .shards import export_shards
from .whole_tensors import export_safetensors

_MAX_FILE_BYTES = 5 * 10**9
_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
_SAFETENSORS_OPTIONS = ("max_file_size", "strip_prefix", "dtype", "config")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", metavar="SRC", help="a checkpoint's directory or file, or a Megatron run")
    parser.add_argument("destination", metavar="DST", help="the directory to make")
    parser.add_argument("--weights-only", action="store_true", help="leave out optimizer and RNG state")
    parser.add_argument(
        "--format", choices=("dcp", "safetensors"), default="dcp", help="dcp, as SRC is, or safetensors"
    )
    parser.add_argument(
        "--max-file-size", type=typed(values.size), metavar="SIZE", help="of a safetensors file; 5GB"
    )
    parser.add_argument("--strip-prefix", metavar="PREFIX", help="export only these keys, without the prefix")
    parser.add_argument("--dtype", choices=_DTYPES, help="cast floating-point tensors")
    parser.add_argument("--config", metavar="PATH", help="a config.json for transformers, or its directory")
    parser.add_argument("--overwrite", action="store_true", help="replace the checkpoint in DST")
    parser.add_argument("--json", action="store_true", help="print JSON instead of text")
    parser.epilog = "Tensors keep their shapes. Megatron Bridge converts Megatron's to Hugging Face's."


def run(arguments: argparse.Namespace) -> int:
    as_safetensors = arguments.format == "safetensors"
    for option in _SAFETENSORS_OPTIONS:
        if getattr(arguments, option) is not None and not as_safetensors:
            raise FastCkptError(f"--{option.replace('_', '-')} needs --format safetensors")
    source = Contents(arguments.source, weights_only=arguments.weights_only)
    destination, count = (_as_safetensors if as_safetensors else _as_dcp)(source, arguments)
    if arguments.json:
        show_json(
            {
                "source": source.place.path,
                "destination": destination.checkpoint_path,
                "format": arguments.format,
                "tensors": count,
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
    what = f"{count} tensor(s), {format_bytes(destination.nbytes)}"
    say(f"Exported {source.place.path} to {destination.checkpoint_path}: {what}", "green")
    return 0


def _as_dcp(source: Contents, arguments: argparse.Namespace) -> tuple[ExportDestination, int]:
    """Return where the export went, and its number of tensors."""
    if not (dcp := source.dcp):
        raise FastCkptError(
            f"{source.place.path} is {source.kind.description}. Only a DCP directory can be exported in its "
            "own format: pass --format safetensors"
        )
    destination = ExportDestination(arguments.destination, source, False, arguments.overwrite)
    with _sigterm_interrupts(), destination, progress("exporting") as report:
        export_shards(dcp, destination, report, weights_only=arguments.weights_only)
    return destination, len(dcp.index.tensors)


def _as_safetensors(source: Contents, arguments: argparse.Namespace) -> tuple[ExportDestination, int]:
    destination = ExportDestination(arguments.destination, source, True, arguments.overwrite)
    prefix, max_file_bytes = arguments.strip_prefix or "", arguments.max_file_size or _MAX_FILE_BYTES
    with _sigterm_interrupts(), destination, progress("exporting") as report:
        config = None if arguments.config is None else read_config(arguments.config, arguments.dtype)
        tensors = select_tensors(source, prefix, _DTYPES.get(arguments.dtype))
        warnings = [*config.notes, *misfit_warnings(config.settings, source, prefix)] if config else []
        content = config.content if config else None
        export_safetensors(
            source, tensors, destination, report, max_file_bytes=max_file_bytes, config=content
        )
    destination.notes += [*left_out_notes(source, prefix, len(tensors)), *warnings]
    return destination, len(tensors)


@contextlib.contextmanager
def _sigterm_interrupts() -> Iterator[None]:
    """So that it cleans up as after Ctrl-C."""
    with contextlib.ExitStack() as stack:
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, previous)
        yield
