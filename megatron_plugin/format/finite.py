"""Counts NaNs and infinities in a tensor's raw bytes."""

import math

import numpy as np
import torch

# Without the sign bit, an infinity has these bits and a NaN has more.
_INFINITY = {
    "float64": 0x7FF << 52,
    "float32": 0xFF << 23,
    "bfloat16": 0xFF << 7,
    "float16": 0x1F << 10,
    "float8_e5m2": 0x1F << 2,
}
# These have no infinity. A mask, and the bits of a NaN under it.
_ONLY_NAN = {
    "float8_e4m3fn": (0x7F, 0x7F),
    "float8_e4m3fnuz": (0xFF, 0x80),
    "float8_e5m2fnuz": (0xFF, 0x80),
    "float8_e8m0fnu": (0xFF, 0xFF),
}
_SUMS_QUICKLY = (torch.float64, torch.float32, torch.bfloat16)
_STEP = 1 << 18


def count_non_finite(content: memoryview, dtype: torch.dtype) -> tuple[int, int]:
    """NaNs and infinities. A complex number's two parts count apart."""
    dtype = dtype.to_real() if dtype.is_complex else dtype
    name = str(dtype).removeprefix("torch.")
    if not len(content) or not (name in _INFINITY or name in _ONLY_NAN):
        return 0, 0
    # One pass at the speed of memory. A sum that only overflowed is sorted out below.
    if dtype in _SUMS_QUICKLY and math.isfinite(torch.frombuffer(content, dtype=dtype).sum().item()):
        return 0, 0
    bits, nans, infinities = np.frombuffer(content, f"u{dtype.itemsize}"), 0, 0
    mask, first = _ONLY_NAN.get(name) or ((1 << 8 * dtype.itemsize - 1) - 1, _INFINITY[name])
    for start in range(0, len(bits), _STEP):
        masked = bits[start : start + _STEP] & bits.dtype.type(mask)
        if name in _ONLY_NAN:
            nans += int(np.count_nonzero(masked == first))
        elif masked.max() >= first:
            nans += int(np.count_nonzero(masked > first))
            infinities += int(np.count_nonzero(masked == first))
    return nans, infinities
