"""Checks FAST_CKPT=1 as installed. `nox -s install` runs a copy beside examples/, outside the checkout."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

SAVE = Path(__file__).with_name("save.py")

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "GLOO_SOCKET_IFNAME": "lo"}


def python(*arguments: str | Path, switch: bool) -> str:
    variables = {name: value for name, value in os.environ.items() if not name.startswith("FAST_CKPT")}
    variables |= OFFLINE | ({"FAST_CKPT": "1"} if switch else {})
    result = subprocess.run(
        [sys.executable, *arguments],
        env=variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


def writers(run: Path) -> dict[str, set[str]]:
    """Who wrote the data files of each checkpoint."""
    return {
        path.parent.name: {"ours" if path.read_bytes().endswith(b"fast-ckpt crc32", 0, -4) else "stock"}
        for path in run.glob("*/.metadata")
    }


def assert_we_saved(run: Path, steps: dict[str, int], output: str) -> None:
    assert writers(run) == {name: {"ours"} for name in steps}, writers(run)
    records = [json.loads(line) for line in (run / "fast_ckpt_log.jsonl").read_text().splitlines()]
    assert [record["step"] for record in records if record["event"] == "save"] == [*steps.values()], records
    assert len(re.findall(r"fast-ckpt: on\b", output)) == 1, output


def a_script_that_never_names_us_saves_through_our_writer() -> None:
    output = python(SAVE, "on", switch=True)
    assert_we_saved(Path("on"), {"step-1": 1, "step-2": 2}, output)


def a_pretrain_script_under_plain_torchrun_saves_through_our_writer() -> None:
    output = python("examples/megatron/run_on_cpu.py", Path("pretrain").resolve(), "--no-plugin", switch=True)
    assert_we_saved(Path("pretrain/checkpoints"), {f"iter_{step:07d}": step for step in (3, 6, 7)}, output)


def without_the_variable_nothing_of_ours_is_imported() -> None:
    output = python(SAVE, "off", switch=False)
    modules = Path("off/modules.txt").read_text().split()
    assert "megatron.core" in modules
    assert [name for name in modules if name.startswith(("megatron_plugin", "nemo_plugin"))] == []
    assert writers(Path("off")) == {"step-1": {"stock"}, "step-2": {"stock"}}
    assert "fast-ckpt:" not in output and not Path("off/fast_ckpt_log.jsonl").exists()


def pip_works_with_the_variable_set() -> None:
    listing = ["-m", "pip", "--disable-pip-version-check", "list"]
    assert python(*listing, switch=True) == python(*listing, switch=False)
    # An isolated build starts interpreters that see only part of the environment.
    project = Path("project")
    project.mkdir()
    (project / "pyproject.toml").write_text('[project]\nname = "bystander"\nversion = "1"\n')
    (project / "bystander.py").write_text("print('imported')\n")
    output = python("-m", "pip", "install", "--verbose", project.resolve(), switch=True)
    assert "Error processing line" not in output and "Traceback" not in output, output
    assert python("-c", "import bystander", switch=True) == "imported\n"


if __name__ == "__main__":
    for check in (
        a_script_that_never_names_us_saves_through_our_writer,
        a_pretrain_script_under_plain_torchrun_saves_through_our_writer,
        without_the_variable_nothing_of_ours_is_imported,
        pip_works_with_the_variable_set,
    ):
        check()
        print("passed:", check.__name__.replace("_", " "))
