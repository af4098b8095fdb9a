"""The signal path of docs/preemption.md, with Megatron's real `pretrain()`."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import pytest

from examples.megatron import run_on_cpu
from tests.support.pretrain import ROOT, Pretrain, Run, ranks_that_wrote_with_our_writer
from tests.training.conftest import ASYNC, ASYNC_WRITE_DELAY_S, DATA_PARALLEL

pytestmark = pytest.mark.training


def job(local: Path) -> str:
    tier = f"--fast-ckpt-local-dir {shlex.quote(str(local))} --fast-ckpt-local-interval 2"
    return f"{DATA_PARALLEL} --fast-ckpt {ASYNC} --exit-signal-handler {tier}"


def assert_resumed_from_shared(run: Run, step: int, unbroken: Run) -> None:
    assert run.succeeded().losses == {n: loss for n, loss in unbroken.losses.items() if n > step}
    assert [(load["step"], load["tier"]) for load in run.log("load")] == [(step, "shared")]


def test_sigterm_to_torchrun_commits_the_save_in_flight_and_one_more(
    pretrain: Pretrain, stock_run: Run, tmp_path: Path
) -> None:
    run, ready, log = Run(tmp_path, [], []), tmp_path / "ready", tmp_path / "torchrun.log"
    command = [
        *(*run_on_cpu.torchrun(2), "-m", "tests.training.until_preempted", ready),
        *("-m", "megatron_plugin", run_on_cpu.pretrain_script(), *run_on_cpu.pretrain_arguments(tmp_path)),
        *shlex.split(job(tmp_path / "local")),
    ]
    variables = dict.fromkeys(["WANDB_DATA_DIR", "WANDB_CACHE_DIR"], str(tmp_path / "wandb-data"))
    variables |= os.environ | run_on_cpu.ENVIRONMENT | {"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "240"}
    with open(log, "wb") as output:
        torchrun = psutil.Popen(command, cwd=ROOT, env=variables, stdout=output, stderr=subprocess.STDOUT)

    def wait_until(is_so: Callable[[], bool]) -> None:
        while not is_so():
            assert torchrun.poll() is None, log.read_text()[-5000:]
            time.sleep(0.05)

    try:
        wait_until(lambda: len(list(tmp_path.glob("ready.*"))) == 2)
        assert not (run.checkpoint(3) / ".metadata").exists()
        for sent in (1, 2):  # Slurm repeats it
            torchrun.send_signal(signal.SIGTERM)
            wait_until(lambda sent=sent: log.read_text().count("closing signal SIGTERM") >= 2 * sent)
        ready.touch()
        assert torchrun.wait() == 1
    finally:
        for process in [*torchrun.children(recursive=True), torchrun] if torchrun.is_running() else []:
            process.kill()
    assert "forcefully exiting" not in log.read_text()
    assert [save["step"] for save in run.log("local_save")] == [2]
    assert [save["step"] for save in run.log("save")] == run.saved_steps == [3, 4] and run.tracked_step == 4
    assert ranks_that_wrote_with_our_writer(run.checkpoint(4)) == {0, 1}

    shutil.rmtree(tmp_path / "wandb")
    assert_resumed_from_shared(pretrain(tmp_path, job(tmp_path / "local")), 4, stock_run)


def test_sigterm_to_one_node_during_a_local_save_ends_all_with_a_shared_one(
    pretrain: Pretrain, stock_run: Run, tmp_path: Path
) -> None:
    def nodes(names: str) -> list[tuple[str, str]]:
        return [(str(tmp_path / "disks" / name), str(tmp_path / "local")) for name in names]

    arguments, directory = f"{job(tmp_path / 'local')} --save-interval 100", tmp_path / "job"
    faults = {"sigterm_at_step": 3, "write_delay_s": ASYNC_WRITE_DELAY_S}
    run = pretrain(directory, arguments, nodes=nodes("ab"), **faults).succeeded()
    assert [save["step"] for save in run.log("local_save")] == [2]
    assert run.saved_steps == [3] and run.tracked_step == 3

    shutil.rmtree(directory / "wandb")
    assert_resumed_from_shared(pretrain(directory, arguments, nodes=nodes("cd")), 3, stock_run)


@pytest.mark.parametrize(
    ("arguments", "variables", "saved"),
    [("--fast-ckpt", {}, [2]), (ASYNC, {"FAST_CKPT": "1"}, [3, 4])],
    ids=["before the first save", "under the switch, with a save in flight"],
)
def test_sigterm_to_every_process_ends_wandbs_service_and_the_job_still_saves(
    pretrain: Pretrain,
    stock_run: Run,
    tmp_path: Path,
    arguments: str,
    variables: dict[str, str],
    saved: list[int],
) -> None:
    run = pretrain(
        tmp_path,
        f"{DATA_PARALLEL} {arguments} --exit-signal-handler --num-workers 1",
        plugin=not variables,
        script=Path(__file__).with_name("preempted_whole.py"),
        variables=variables | {"PREEMPTED_STEP": str(saved[-1])},
        write_delay_s=ASYNC_WRITE_DELAY_S if ASYNC in arguments else 0,
    ).succeeded()
    assert re.search("Signalled: .*wandb-core", run.output)
    assert run.output.count("W&B's service has ended") == 1
    assert [save["step"] for save in run.log("save")] == saved and run.tracked_step == saved[-1]

    resumed = pretrain.resume_with_stock(run.checkpoints, tmp_path / "resumed", saved[-1], DATA_PARALLEL)
    assert resumed.losses == {step: loss for step, loss in stock_run.losses.items() if step > saved[-1]}
