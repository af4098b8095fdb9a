"""The manual's loop, in an environment that has only this package and what it requires."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

from packaging.requirements import Requirement

from tests.run.loops import logged, steps_in
from tests.support import faults

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "plain_loop.py"


def link_requirements(name, site):
    for requirement in map(Requirement, importlib.metadata.requires(name) or ()):
        if not requirement.marker or requirement.marker.evaluate({"extra": ""}):
            distribution = importlib.metadata.distribution(requirement.name)
            for top in {file.parts[0] for file in distribution.files} - {"..", *os.listdir(site)}:
                (site / top).symlink_to(distribution.locate_file(top))
            link_requirements(requirement.name, site)


def test_the_manual_shows_the_example():
    assert EXAMPLE.read_text().split("\n", 2)[2] in (ROOT / "docs" / "run.md").read_text()


def test_without_megatron_it_resumes_from_either_tier_to_the_losses_of_an_unbroken_run(tmp_path):
    (site := tmp_path / "site").mkdir()
    link_requirements("megatron-fast-ckpt", site)
    (site / "megatron_plugin").symlink_to(ROOT / "megatron_plugin")

    def python(*arguments, **variables):
        variables = os.environ | {"PYTHONPATH": str(site)} | variables
        command = [sys.executable, "-S", *map(str, arguments)]
        return subprocess.run(command, env=variables, cwd=tmp_path, text=True, capture_output=True)

    def losses(directory, steps, **variables):
        job = python(EXAMPLE, directory, steps, **variables)
        assert job.returncode == 0, job.stderr
        return re.findall(r"step \d+: loss [\d.]+", job.stdout)

    assert "No module named 'megatron'" in python("-c", "import megatron").stderr
    unbroken, run = losses("unbroken", 80), tmp_path / "run"
    # A local save is left out while a shared one is in flight, so step 50 is saved by a job of its own.
    assert losses(run, 45, FAST_CKPT_LOCAL_DIR="node") == unbroken[:45]
    assert losses(run, 55, FAST_CKPT_LOCAL_DIR="node") == unbroken[40:55]
    assert losses(run, 60, FAST_CKPT_LOCAL_DIR="node") == unbroken[50:60]
    faults.flip_bit(run / "step-60/state/__0_0.distcp", 4000)
    assert losses(run, 80) == unbroken[40:]
    assert steps_in(run) == ["step-60", "step-60-v2", "step-80"]
    assert {record["backend"] for record in logged(run, "save")} <= {"direct", "buffered"}
