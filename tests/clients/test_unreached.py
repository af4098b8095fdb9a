"""Trainers that write files of their own, which the switch does not reach."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.clients.jobs import ON, SCRIPTS

pytestmark = pytest.mark.clients


def test_one_line_says_that_hugging_faces_saves_are_not_reached(tmp_path: Path) -> None:
    command = [sys.executable, SCRIPTS / "hugging_face_job.py", tmp_path]
    variables = os.environ | ON | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-2"]
    (line,) = re.findall("fast-ckpt: .*", done.stdout + done.stderr)
    assert "does not reach the saves of transformers.trainer.Trainer" in line
