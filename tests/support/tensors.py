"""Tensors of every kind that a state may hold."""

import math

import torch

DTYPES = [
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2),
    *(torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.bool),
    *(torch.complex64, torch.complex128),
]


def random_bits(shape, dtype, seed=0):
    """Any bit pattern, NaNs too."""
    generator = torch.Generator().manual_seed(seed)
    count, top = math.prod(shape) * dtype.itemsize, 2 if dtype == torch.bool else 256
    if not count:
        return torch.empty(shape, dtype=dtype)
    return torch.randint(top, (count,), dtype=torch.uint8, generator=generator).view(dtype).view(shape)


def bits(tensor):
    flat = tensor.detach().cpu().resolve_conj().reshape(-1)
    packed = torch.empty(flat.shape, dtype=flat.dtype).copy_(flat)
    return tensor.dtype, tuple(tensor.shape), packed.view(torch.uint8).numpy().tobytes() if len(flat) else b""


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    assert [key for key in expected if bits(found[key]) != bits(expected[key])] == []


def blank_like(state):
    return {key: torch.zeros(tensor.shape, dtype=tensor.dtype) for key, tensor in state.items()}


def awkward_tensors():
    """Some are larger than a 64 KiB block, so that they are split."""
    base = random_bits((300, 200), torch.float32, 1)
    return {
        **{str(dtype): random_bits((7, 5), dtype, 2) for dtype in DTYPES},
        "scalar": torch.tensor(3.5),
        "empty": torch.empty(0, 3),
        "whole": base,
        "shared": base,
        "transposed": base.t(),
        "offset": base[17:],
        "strided": base[::3, 1::2],
        "permuted": random_bits((9, 70, 110), torch.int16, 3).permute(2, 0, 1),
        "expanded": random_bits((1, 300), torch.bfloat16, 4).expand(400, 300),
        "conjugate": torch.complex(torch.arange(9.0), torch.ones(9)).conj(),
        "odd length": random_bits((200_001,), torch.uint8, 5),
        "parameter": torch.nn.Parameter(torch.arange(6.0)),
    }


class Quantized(torch.Tensor):
    """Like Transformer Engine's fp8 tensor: a wrapper with a nominal dtype and no bytes of its own."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, codes):
        return torch.Tensor._make_wrapper_subclass(cls, codes.shape, dtype=torch.float32)

    def __init__(self, codes):
        self.codes = codes

    def dequantize(self):
        return self.codes.float() / 2

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        if func is torch.ops.aten.copy_.default and isinstance(args[0], cls):
            args[0].codes.copy_(args[1] * 2)
            return args[0]
        if func in (torch.ops.aten.detach.default, torch.ops.aten.slice.Tensor, torch.ops.aten.view.default):
            return cls(func(args[0].codes, *args[1:]))
        raise NotImplementedError(func)
