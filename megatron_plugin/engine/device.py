"""Every CUDA call that saving makes. Only the calling thread makes them."""

from collections.abc import Callable
from contextlib import AbstractContextManager

import torch

from ..util.notices import warn_once
from ..util.torch_private import copy_all

_PORTABLE = 1  # cudaHostRegisterPortable: pinned for every device of the process


class Device:
    """Copies tensors into host blocks. Tests replace it with a device whose copies land late."""

    def is_host(self, tensor: torch.Tensor) -> bool:
        return tensor.is_cpu

    def synchronize(self) -> None:
        """Wait for all training streams, which may still be writing to device or pinned tensors."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    def random_streams_kept(self) -> AbstractContextManager[None]:
        """Put torch's generators back afterwards, without making a context on another GPU."""
        return torch.random.fork_rng([torch.cuda.current_device()] if torch.cuda.is_initialized() else [])

    def pin(self, address: int, nbytes: int) -> Callable[[], object] | None:
        """Pin host memory in place, and return what unpins it.

        Not `pin_memory`, which rounds up to a power of two and is inherited by forks.
        """
        if not torch.cuda.is_initialized():
            return None
        runtime = torch.cuda.cudart()
        if code := int(runtime.cudaHostRegister(address, nbytes, _PORTABLE)):
            warn_once(f"cannot pin staging memory (CUDA error {code}); copies from the GPU will be slower")
            _clear_last_error()
            return None
        index = torch.cuda.current_device()

        def unpin() -> None:
            with torch.cuda.device(index):
                runtime.cudaHostUnregister(address)

        return unpin

    def copy(self, targets: list[torch.Tensor], sources: list[torch.Tensor]) -> Callable[[], None]:
        """Start the copies, and return what waits until they have landed."""
        devices = {source.device for source in sources if not source.is_cpu}
        only_cuda = all(device.type == "cuda" for device in devices)
        copy_all(targets, sources, non_blocking=only_cuda)
        events = [torch.cuda.current_stream(device).record_event() for device in devices if only_cuda]

        def wait() -> None:
            for event in events:
                event.synchronize()

        return wait


def _clear_last_error() -> None:
    # The runtime keeps a failed call's code, and torch would raise it after training's next kernel.
    try:
        torch.zeros(1, device="cuda")
    except RuntimeError:
        return
