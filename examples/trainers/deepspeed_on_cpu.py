"""Lets DeepSpeed train on gloo without compiling anything. Import it before DeepSpeed."""

import os
from typing import Any

os.environ.update(DS_ACCELERATOR="cpu", DS_BUILD_OPS="0")

import deepspeed

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False


def config_for(stage: int) -> dict[str, Any]:
    zero = {"stage": stage, "reduce_bucket_size": 10**6, "allgather_bucket_size": 10**6}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "zero_optimization": zero,
        "zero_allow_untested_optimizer": True,
        "gradient_clipping": 1.0,
    }
