"""Runs the README's commands in a new clone of the last commit. Only `make test-install` collects this."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.manual import ROOT, block

BLOCKS = {"install": block("README.md", "pip install"), "try": block("README.md", "make demo")}


@pytest.mark.timeout(3600)
@pytest.mark.parametrize("name", BLOCKS)
def test_a_block_of_the_readme_works_in_a_new_clone(tmp_path: Path, name: str) -> None:
    clone, environment = tmp_path / "clone", tmp_path / "environment"
    subprocess.run(["git", "clone", "--quiet", ROOT, clone], check=True)
    subprocess.run([sys.executable, "-m", "venv", environment], check=True)
    from_this_run = ("PYTHONPATH", "MAKEFLAGS", "ARGS")
    variables = {name: value for name, value in os.environ.items() if name not in from_this_run}
    variables["PATH"] = os.pathsep.join([str(environment / "bin"), os.environ["PATH"]])
    subprocess.run(["bash", "-e", "-c", BLOCKS[name]], cwd=clone, env=variables, check=True)
