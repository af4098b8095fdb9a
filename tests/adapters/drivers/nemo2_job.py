"""The job of NeMo 2's own tests, with another interval between its saves."""

from typing import Any

from tests.nemo_plugin import nemo2_jobs


def train(*job: Any, interval: int, **options: Any) -> None:
    example, arguments = nemo2_jobs.example, nemo2_jobs.example.trainer_arguments
    example.trainer_arguments = lambda steps: arguments(steps) | {"val_check_interval": interval}
    nemo2_jobs.train(*job, **options)
