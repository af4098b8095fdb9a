"""Runs the commands of docs/trainers.md as they are typed, so that the switch is on as Python starts."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import command
from tests.support.pretrain import json_lines

ROOT = Path(__file__).resolve().parents[2]
RECIPES = [
    *(pytest.param(name, marks=pytest.mark.trainers) for name in ("hugging_face", "lightning", "deepspeed")),
    pytest.param("verl", marks=pytest.mark.clients),
]


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_saves_and_resumes(tmp_path: Path, name: str) -> None:
    page = (ROOT / "docs/trainers.md").read_text()
    (line,) = re.findall(rf"^FAST_CKPT=1 .*examples\.trainers\.with_{name} run 20$", page, re.MULTILINE)
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    modules = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    variables = os.environ | {
        "PATH": path,
        "PYTHONPATH": modules,
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    for typed in (line, line.replace("run 20", "run 30")):
        done = subprocess.run(typed, shell=True, cwd=tmp_path, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr[-3000:]
    log = json_lines(tmp_path / "run/fast_ckpt_log.jsonl")
    events = list(dict.fromkeys((record["event"], record["step"]) for record in log))
    assert events == [("save", 10), ("save", 20), ("load", 20), ("save", 30)]
    assert not [record for record in log if record.get("backend") == "stock"]
    command("verify", tmp_path / "run")
