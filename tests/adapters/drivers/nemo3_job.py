"""The job of NeMo 3's own tests, which saves through Lightning's async IO on request."""

from typing import Any

from tests.nemo_plugin import nemo3_jobs  # It hides Megatron, so it comes before Lightning.


def train(*job: Any, asynchronous: bool, **options: Any) -> None:
    from lightning.pytorch.plugins.io import AsyncCheckpointIO, TorchCheckpointIO

    build = nemo3_jobs.example.build

    def build_with_async_io(config: Any) -> Any:
        trainer, model = build(config)
        trainer.strategy.checkpoint_io = AsyncCheckpointIO(TorchCheckpointIO())
        return trainer, model

    if asynchronous:
        nemo3_jobs.example.build = build_with_async_io
    nemo3_jobs.train(*job, **options)
