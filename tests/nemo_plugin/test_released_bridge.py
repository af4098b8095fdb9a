"""Bridge's manager keeps the name and the methods that each release gave it. See tests/released."""

import subprocess
import sys

import pytest

from tests.nemo_plugin.runs import ROOT
from tests.released.jobs import RELEASES

pytestmark = pytest.mark.bridge

# In a process of its own, because importing Bridge without a GPU patches torch.
CHECK = """
import json, pathlib, sys
from examples.bridge import on_cpu
on_cpu.install()
from tests.released.surface import assert_still_there
for path in sys.argv[1:]:
    assert_still_there(json.loads(pathlib.Path(path).read_text()))
"""


def test_the_released_names_of_the_manager_are_still_there() -> None:
    command = [sys.executable, "-c", CHECK, *(release / "bridge.json" for release in RELEASES)]
    check = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert check.returncode == 0, check.stderr
