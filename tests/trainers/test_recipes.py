"""Runs the commands of docs/trainers.md as they are typed, so that the switch is on as Python starts."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.commands import command
from tests.support.manual import ROOT, block
from tests.support.pretrain import json_lines

# Each recipe's marker, and a text that only its block contains. `make test-long` runs Megatron-LM's.
RECIPES = {
    "megatron": (pytest.mark.training, "run_on_cpu.py"),
    "hugging_face": (pytest.mark.trainers, "with_hugging_face"),
    "lightning": (pytest.mark.trainers, "with_lightning"),
    "deepspeed": (pytest.mark.trainers, "with_deepspeed"),
    "verl": (pytest.mark.clients, "with_verl"),
}
COMMANDS = {name: block("docs/trainers.md", text) for name, (_, text) in RECIPES.items()}


@pytest.mark.parametrize("name", [pytest.param(name, marks=mark) for name, (mark, _) in RECIPES.items()])
def test_a_recipe_saves_and_resumes(tmp_path: Path, name: str) -> None:
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    run = tmp_path / ("run/checkpoints" if name == "megatron" else "run")
    path = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])
    modules = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    variables = os.environ | {
        "PATH": path,
        "PYTHONPATH": modules,
        "HF_HUB_OFFLINE": "1",
        "OMP_NUM_THREADS": "1",
    }
    for typed in (COMMANDS[name], COMMANDS[name].removesuffix(" 20") + " 30"):
        done = subprocess.run(
            ["bash", "-e", "-c", typed], cwd=tmp_path, env=variables, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr[-3000:]
    log = json_lines(run / "fast_ckpt_log.jsonl")
    events = list(dict.fromkeys((record["event"], record["step"]) for record in log))
    assert events == [("save", 10), ("save", 20), ("load", 20), ("save", 30)]
    assert not [record for record in log if record.get("backend") == "stock"]
    command("verify", run)
