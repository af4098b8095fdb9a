"""A step of two saves and a small file, all of which tell the version that they belong to."""

import json

import torch
import torch.distributed.checkpoint as dcp

from megatron_plugin import Run


def weights(version):
    return {"weight": torch.arange(20_000.0) + version}


def moments(version):
    return {"moment": torch.arange(3_000.0) * version, "version": version}


def save(run, number, version, **options):
    with run.step(number, **options) as step:
        step.save(weights(version), "weights")
        step.write("notes.json", str(version).encode())
        step.save(moments(version), "moments")


def resume(run, step=None):
    """The step and its version. Fails if the parts are not all of one version."""
    versions = [None]

    def load(checkpoint):
        loaded = checkpoint.load(weights(-1), "weights") | checkpoint.load(moments(-1), "moments")
        versions[0] = version = int(checkpoint.read("notes.json"))
        torch.testing.assert_close(loaded, weights(version) | moments(version), rtol=0, atol=0)

    return run.resume(load, step), versions[0]


def restart(directory, step=None, **settings):
    with Run(directory, **settings) as run:
        return resume(run, step)


def version_by_stock(path):
    dcp.load(first := weights(-1), checkpoint_id=path / "weights")
    dcp.load(second := moments(-1), checkpoint_id=path / "moments")
    version = int((path / "notes.json").read_text())
    torch.testing.assert_close(first | second, weights(version) | moments(version), rtol=0, atol=0)
    return version


def steps_in(directory):
    return sorted(path.name for path in directory.glob("step-*"))


def logged(directory, event):
    lines = map(json.loads, (directory / "fast_ckpt_log.jsonl").read_text().splitlines())
    return [line for line in lines if line["event"] == event]
