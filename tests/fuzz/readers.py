"""Each parser as a function of bytes, and a child process to call it in, with caps on memory and time."""

import contextlib
import faulthandler
import io
import multiprocessing
import os
import pickle
import resource
import signal
import traceback
import zipfile
from pathlib import Path

import torch

from megatron_plugin import FastCkptConfig
from megatron_plugin.cli import main
from megatron_plugin.errors import ConfigError, DamagedCheckpointError, FastCkptError
from megatron_plugin.format.archive import in_memory
from megatron_plugin.format.index import parse_index
from megatron_plugin.format.lineage import Lineage
from megatron_plugin.format.trackers import STATE_TRACKER, TEXT_TRACKER, parse_tracker

MEMORY_CAP = 1 << 30
SECONDS_CAP = 10  # of CPU time, so that a busy machine fails nothing
_WAIT_CAP = 60


class ReportError(FastCkptError):
    pass


def resumed_metadata(content):
    return parse_index(content, ".metadata")


def verified_metadata(content):
    return parse_index(content, ".metadata", untrusted=True)


def shard(content):
    archive = in_memory(content)
    archive.check()
    return archive.raw_tensor() or archive.load_unusual()


def state_tracker(content):
    return parse_tracker(content, STATE_TRACKER)


def text_tracker(content):
    return parse_tracker(content, TEXT_TRACKER)


def lineage(content):
    parsed = Lineage.parse(content)
    return [list(parsed.line(name)) for name in parsed.nodes]


def config(source):
    os.environ["FAST_CKPT_CONFIG"] = _file(source)
    return FastCkptConfig()


def log(source):
    with contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(io.StringIO()) as err:
        if main(["report", _file(source), "--mtbf", "8h", "--html"]):
            raise ReportError(err.getvalue())
    return out.getvalue()


def _file(source):
    if isinstance(source, bytes):
        Path("input").write_bytes(source)
        return "input"
    return str(source)


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def recipe_of(container):
    return zipfile.ZipFile(io.BytesIO(container)).read("archive/data.pkl")


def with_recipe(container, recipe):
    """The container with another pickle, and right CRCs."""
    with zipfile.ZipFile(io.BytesIO(container)) as old, zipfile.ZipFile(file := io.BytesIO(), "w") as new:
        for name in old.namelist():
            new.writestr(zipfile.ZipInfo(name), recipe if name.endswith("data.pkl") else old.read(name))
    return file.getvalue()


def refusal(reader, content):
    """The message, or None if it was read. Any other error passes."""
    signal.setitimer(signal.ITIMER_PROF, SECONDS_CAP)  # these signals end the process, even inside C code
    signal.alarm(_WAIT_CAP)
    try:
        reader(content)
    except {config: ConfigError, lineage: ValueError, log: ReportError}.get(
        reader, DamagedCheckpointError
    ) as error:
        assert "MemoryError" not in str(error) and not isinstance(error.__cause__, MemoryError), "no memory"
        assert len(str(error)) < 60_000, "the message is too long"
        return str(error)
    return None


def capped(directory, function, *arguments):
    """`function(*arguments)` in a child. Forked, as importing torch for each input would take seconds."""

    def child():
        os.chdir(directory)
        faulthandler.disable()
        torch.set_num_threads(1)
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (used + MEMORY_CAP,) * 2)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        try:
            outcome = True, function(*arguments)
        except BaseException:
            outcome = False, traceback.format_exc()[-3000:]
        Path("outcome").write_bytes(pickle.dumps(outcome))

    process = multiprocessing.get_context("fork").Process(target=child)
    process.start()
    try:
        process.join()
    finally:
        process.kill()
    assert process.exitcode == 0, f"ended by {signal.Signals(abs(process.exitcode)).name}; see {directory}"
    passed, result = pickle.loads((directory / "outcome").read_bytes())
    assert passed, result
    return result
