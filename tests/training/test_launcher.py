"""The launcher's own messages, which need no Megatron."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.pretrain import ROOT


def launch(*arguments: str | Path) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, "-m", "megatron_plugin", *arguments]
    return subprocess.run(command, cwd=ROOT, capture_output=True, text=True)


def test_a_missing_script_is_named() -> None:
    done = launch("no_such_script.py", "--fast-ckpt")
    assert done.returncode == 1
    assert "there is no script no_such_script.py" in done.stderr and "usage:" in done.stderr


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--fast-ckpt-writters=4", "the nearest valid name is --fast-ckpt-writers"),
        ("", "needs megatron-core"),
    ],
    ids=["misspelt flag", "no Megatron"],
)
def test_the_script_does_not_start_when_the_flag_cannot_work(tmp_path: Path, flag: str, advice: str) -> None:
    # The script's own Megatron comes first on the path, as a checkout's does. This one is empty.
    (tmp_path / "megatron").mkdir()
    (tmp_path / "megatron" / "__init__.py").touch()
    (tmp_path / "train.py").write_text("print('started')")
    done = launch(tmp_path / "train.py", "--fast-ckpt", flag)
    assert (done.returncode, done.stdout) == (1, "")
    assert advice in done.stderr and "Traceback" not in done.stderr
