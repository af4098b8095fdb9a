"""`make test-gpu` on gloo, so that its scenarios, its driver and its report are known to work."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu import scenarios
from tests.gpu.jobs import ROOT, Failure, Jobs
from tests.gpu.report import Report, anonymous

pytestmark = pytest.mark.training

SECRET = "not-for-the-report"


def run(directory: Path, *arguments: str, **variables: str) -> tuple[subprocess.CompletedProcess[str], str]:
    report = directory / "report.md"
    command = [sys.executable, "-m", "tests.gpu", f"--directory={directory / 'data'}", f"--report={report}"]
    done = subprocess.run(
        [*command, "--minutes=60", *arguments],
        cwd=ROOT,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert not any((directory / "data").iterdir())
    return done, report.read_text()


@pytest.mark.timeout(1800)
def test_every_scenario_passes(tmp_path: Path) -> None:
    done, report = run(tmp_path, "--device=cpu")
    assert done.returncode == 0, report
    assert all(f"| {name} | passed |" in report for name in scenarios.ALL), report
    assert all(text in report for text in ("- megatron-core: 0.", "- torch: 2.", "## benchmark", "stock"))


class BrokenSingleFile(Jobs):
    """Its ranks stand in for two_ranks.py, and rank 1 fails in one scenario."""

    RANK = """
import os, pathlib, sys
for name in sys.argv[3:]:
    pathlib.Path(sys.argv[2], name).mkdir(exist_ok=True)
    if (name, os.environ["RANK"]) == ("single_file", "1"):
        while not pathlib.Path(sys.argv[2], f"{name}.0.passed").exists():
            pass
        sys.exit(f"broken by {os.environ['SOME_TOKEN']}")
    pathlib.Path(sys.argv[2], f"{name}.{os.environ['RANK']}.passed").write_text("fine")
"""

    def run_ranks(self, name: str, arguments: list[object], **options: object) -> None:
        super().run_ranks(name, ["-c", self.RANK, *arguments[2:]], **options)


def test_a_failure_is_shown_without_secrets_and_the_rest_still_runs(
    tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    monkeypatch.setenv("SOME_TOKEN", SECRET)
    names = ["streams", "single_file", "fp8", "hung_rank"]
    report = Report(tmp_path / "report.md", "cpu", names)
    machine = {"no_fp8": "this GPU has no fp8", "no_pretrain": ""}
    for result in scenarios.run(names, BrokenSingleFile(tmp_path, "cpu", 900), machine):
        report.add(result)
    report.write(1)
    text = (tmp_path / "report.md").read_text()
    assert "2 passed, 1 failed, 1 not run" in text and "| fp8 | not run | this GPU has no fp8 |" in text
    assert "| single_file | FAILED | rank 1 ended with status 1 |" in text
    assert "broken by <secret>" in text and SECRET not in text


def test_a_job_that_hangs_is_ended(tmp_path: Path) -> None:
    with pytest.raises(Failure, match="ran out of time"):
        Jobs(tmp_path, "cpu", 1).run_ranks("hang", ["-c", "import signal; signal.pause()"])


def test_ranks_that_cannot_start_are_tried_once(tmp_path: Path) -> None:
    results = scenarios.run(["streams", "fp8"], Jobs(tmp_path, "cpu", 0), {"no_fp8": "", "no_pretrain": ""})
    assert [result.outcome for result in results] == ["FAILED", "not run"]


def test_two_ranks_on_one_gpu_pass_for_two_hosts(tmp_path: Path) -> None:
    jobs = Jobs(tmp_path, "cuda", 900)
    jobs.gpus = 1
    jobs.run_ranks("a", ["-c", "import os; print(os.environ['LOCAL_RANK'], os.environ['NCCL_HOSTID'])"])
    first, second = ((tmp_path / f"a.{rank}.log").read_text().split() for rank in (0, 1))
    assert first[0] == second[0] == "0" and first[1] != second[1]


def test_without_a_gpu_it_says_so_and_passes_nothing(tmp_path: Path) -> None:
    done, report = run(tmp_path, CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 2 and "a GPU and NCCL" in done.stderr
    assert "Missing: a GPU" in report and "0 passed" in report


def test_the_report_names_no_host_and_no_home(monkeypatch: pytest.MonkeyPatch) -> None:
    monkeypatch.setattr(socket, "gethostname", lambda: "gpu7.lab.example")
    monkeypatch.setenv("HOME", "/home/someone")
    assert anonymous("(gpu7.lab.example) gpu7:12 /home/someone/a") == "(<host>) <host>:12 ~/a"
