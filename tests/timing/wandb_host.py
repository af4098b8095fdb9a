"""A process that reports saves to a W&B in some state: `wandb_host.py DIRECTORY STATE`."""

import atexit
import os
import signal
import sys
from pathlib import Path

import pytest

from megatron_plugin.timing import wandb_sink
from megatron_plugin.timing.reporter import reporter
from megatron_plugin.timing.sinks import LOG_NAME, to_log_file
from tests.support.preemption import sigterm_to_every_process
from tests.support.records import report_save, save_record


def own_service() -> int:
    tasks = Path("/proc/self/task").glob("*/children")
    children = [pid for task in tasks for pid in task.read_text().split()]
    (pid,) = [pid for pid in children if "wandb-core" in Path(f"/proc/{pid}/cmdline").read_text()]
    return int(pid)


def report_without_calling_wandb(directory: str) -> None:
    """Whatever reaches W&B's service goes through its `interface` modules."""
    files = set()
    sys.setprofile(lambda frame, event, argument: files.add(frame.f_code.co_filename))
    for step in range(2, 6):
        report_save(directory, step)
    sys.setprofile(None)
    assert any("reporter" in file for file in files)
    assert not [file for file in files if "wandb/sdk/interface" in file]
    print("the training thread made no call to W&B")


def follow_with_two_runs(directory: str) -> None:
    import wandb

    runs = [wandb.init(dir=f"{directory}/{name}", reinit="create_new") for name in ("first", "second")]
    to_log_file(save_record(directory, 1), f"{directory}/{LOG_NAME}")
    for run in runs:
        run.finish()


def go_on_after_sigterm(directory: str) -> None:
    import wandb

    run = wandb.init(dir=directory)
    report_save(directory, 1)
    with pytest.raises(ValueError, match="must be a file"):
        run.log_artifact(f"{directory}/nothing")
    signal.signal(signal.SIGTERM, lambda *_: None)
    assert "wandb-core" in sigterm_to_every_process()
    for step in range(50):  # the first calls after the service's end may still seem to succeed
        wandb.log({"loss": 0.5}, step=step)
    report_save(directory, 2)
    wandb.config.update({"preempted": True})
    wandb.log_artifact(__file__)
    wandb.finish()


def main(directory: str, state: str) -> None:
    if state == "following":
        return follow_with_two_runs(directory)
    if state == "terminated":
        return go_on_after_sigterm(directory)
    if state == "missing":
        sys.modules["wandb"] = None
        report_save(directory, 1)
        return report_without_calling_wandb(directory)

    import wandb

    run = wandb.init(dir=directory, settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True))
    run.log({"loss": 0.5}, step=5)
    if state == "exit":
        atexit.register(report_save, directory, 6)  # runs after our own handler
    report_save(directory, 1)
    assert reporter._wandb_thread.wait(30)
    if state == "exit":
        return report_without_calling_wandb(directory)

    service = own_service()
    os.kill(service, signal.SIGSTOP if state == "stalled" else signal.SIGKILL)
    try:
        report_without_calling_wandb(directory)
        reporter.flush()
        wandb_sink.DRAIN_TIMEOUT_S = 0.5
        reporter._wandb.drain()
    finally:
        if state == "stalled":
            os.kill(service, signal.SIGCONT)
    if state == "stalled":
        assert reporter._wandb_thread.wait(30)
        run.finish()
    else:  # how W&B itself ends without its service is not ours to test
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
