"""Megatron Bridge's `save_hf_weights` under the switch."""

import contextlib
from pathlib import Path

import pytest

from tests.nemo_plugin.runs import Runner

pytestmark = pytest.mark.bridge


def test_our_writer_makes_the_same_safetensors_and_one_record(tmp_path: Path) -> None:
    with contextlib.closing(Runner("tests.nemo_plugin.bridge_jobs")) as bridge:
        theirs = bridge(tmp_path / "stock", "export", plugin=False).succeeded()
        ours = bridge(tmp_path / "ours", "export", plugin=False, variables={"FAST_CKPT": "1"}).succeeded()
    files = [
        {path.name: path.read_bytes() for path in run.checkpoints.glob("step-5/*")} for run in (ours, theirs)
    ]
    assert files[0] == files[1]
    (record,) = ours.log("save")
    assert (record["step"], record["bytes"]) == (5, len(files[0]["model.safetensors"]))
    assert record["backend"] != "stock"
