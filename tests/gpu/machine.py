"""`machine DEVICE FILE`: what this environment has and lacks. A process of its own, as it starts CUDA."""

import contextlib
import importlib
import importlib.metadata
import json
import os
import platform
import subprocess
import sys
from pathlib import Path
from typing import Any

_NEEDED = {"torch": "torch", "megatron.core": "megatron-core", "numpy": "numpy", "zlib_ng": "zlib-ng"}
_NEEDED |= {"yaml": "pyyaml", "rich": "rich"}
_ALSO_SHOWN = ("transformer-engine", "apex", "nvidia-resiliency-ext", "nemo-toolkit", "megatron-bridge")


def _import_error(module: str) -> str:
    try:
        importlib.import_module(module)
    except Exception as error:  # Transformer Engine raises several kinds
        return f"{module} does not import ({type(error).__name__}: {error})"
    return ""


def _output(*command: str) -> str:
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return "unknown"
    return "; ".join(dict.fromkeys(done.stdout.splitlines()))


def _gpu_facts() -> dict[str, str]:
    import torch

    gpu = torch.cuda.get_device_properties(0)
    return {
        "GPUs": f"{torch.cuda.device_count()} of {gpu.name}, {gpu.total_memory >> 30} GiB, "
        f"capability {gpu.major}.{gpu.minor}",
        "Driver, compute mode": _output(
            "nvidia-smi", "--query-gpu=driver_version,compute_mode", "--format=csv,noheader"
        ),
        "CUDA": str(torch.version.cuda),
        "NCCL": ".".join(map(str, torch.cuda.nccl.version())),
    }


def examine(device: str, directory: Path) -> dict[str, Any]:
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    facts = {
        "Plugin": _output("git", "describe", "--always", "--dirty"),
        "Python": platform.python_version(),
        "Machine": f"Linux {platform.release()}, {len(os.sched_getaffinity(0))} CPUs ({platform.machine()}), "
        f"{memory >> 30} GiB",
        "Filesystem": _output("stat", "--file-system", "--format=%T", str(directory)),
    }
    errors = {module: _import_error(module) for module in _NEEDED}
    missing = [f"{_NEEDED[module]}: {error}" for module, error in errors.items() if error]
    if sys.version_info < (3, 11):  # noqa: UP036
        missing.append("Python 3.11 or later")
    if not errors["torch"]:
        import torch

        facts["torch"] = str(torch.__version__)
        if device == "cuda" and not (torch.cuda.is_available() and torch.distributed.is_nccl_available()):
            missing.append(
                f"a GPU and NCCL: torch {torch.__version__} finds none. --device cpu needs neither"
            )
    if missing:
        return {"facts": facts, "missing": missing}

    from megatron.core import package_info

    facts["megatron-core"] = package_info.__version__
    for name in _ALSO_SHOWN:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[name] = importlib.metadata.version(name)
    no_pretrain = "it needs megatron-core 0.17 or later" if package_info.VERSION < (0, 17) else ""
    gpus, has_bf16, no_fp8 = 0, True, ""
    if device == "cuda":
        facts |= _gpu_facts()
        gpus, capability = torch.cuda.device_count(), torch.cuda.get_device_capability(0)
        has_bf16 = capability >= (8, 0)
        no_fp8 = "this GPU has no fp8" if capability < (8, 9) else _import_error("transformer_engine.pytorch")
    facts["Ranks"] = ("two on gloo", "two on NCCL, sharing one GPU", "two on NCCL")[min(gpus, 2)]
    return {
        "facts": facts,
        "missing": [],
        "gpus": gpus,
        "has_bf16": has_bf16,
        "no_fp8": no_fp8,
        "no_pretrain": no_pretrain or _import_error("megatron.training"),
    }


if __name__ == "__main__":
    result = Path(sys.argv[2])
    result.write_text(json.dumps(examine(sys.argv[1], result.parent)))
