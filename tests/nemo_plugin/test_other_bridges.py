"""Releases of Megatron Bridge that lack a name which the manager replaces or reads."""

import contextlib
from pathlib import Path

import pytest

from tests.nemo_plugin.runs import Runner

pytestmark = pytest.mark.bridge


def test_each_missing_name_leaves_bridge_its_own_manager_unless_ours_is_named(tmp_path: Path) -> None:
    with contextlib.closing(Runner("tests.nemo_plugin.other_bridge_jobs")) as bridge:
        run = bridge(tmp_path, "without_each_name", variables={"FAST_CKPT": "1"}).succeeded()
    assert run.seen[0]["with every name"] == ["FastCheckpointManager"] * 2
