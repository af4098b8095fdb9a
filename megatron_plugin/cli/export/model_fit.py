"""Warns if an export's names don't fit its config, as `from_pretrained` would then return random weights."""

import collections
import contextlib
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from ...errors import FastCkptError, describe
from ...integrity.values import NamedTensor
from ..contents import Contents
from .model_config import CONFIG_FILE
from .selection import renamed
from .transformers_model import ModelLayout, model_layouts

_NAMES_SHOWN = 3
_PREFIXES_TRIED = 5


class _Fit(NamedTuple):
    architecture: str
    missing: list[str]
    misshapen: list[str]
    unused: list[str]

    @property
    def flaws(self) -> tuple[int, int]:
        """Weights that don't load count before tensors that are only ignored."""
        return len(self.missing) + len(self.misshapen), len(self.unused)


def misfit_warnings(settings: dict[str, Any], source: Contents, prefix: str) -> list[str]:
    try:
        layouts = model_layouts(settings)
    except Exception as error:
        is_absent = isinstance(error, ModuleNotFoundError) and error.name in (
            "transformers",
            "huggingface_hub",
        )
        reason = "transformers is not installed" if is_absent else describe(error)[:300]
        return [f"The names were not checked against {CONFIG_FILE}: {reason}"]
    fit = _best_fit(layouts, renamed(source, prefix))
    model, warnings = f"{fit.architecture} of {CONFIG_FILE}", []
    if fit.missing:
        warnings.append(
            f"WARNING: the export lacks {len(fit.missing)} weight(s) of the {model}, which from_pretrained "
            f"would leave random: {_some(fit.missing)}"
        )
    if fit.misshapen:
        warnings.append(
            f"WARNING: {len(fit.misshapen)} tensor(s) have other shapes in the {model}: "
            + _some(fit.misshapen)
        )
    if fit.unused:
        warnings.append(f"The {model} does not use {len(fit.unused)} tensor(s): {_some(fit.unused)}")
    if fit.missing and (better := _better_prefix(layouts, source, fit)):
        option = f"--strip-prefix {shlex.quote(better[0])}" if better[0] else "no --strip-prefix"
        warnings.append(f"The names would fit{' better' if better[1].flaws[0] else ''} with {option}")
    return warnings


def _best_fit(layouts: Sequence[ModelLayout], tensors: Mapping[str, NamedTensor]) -> _Fit:
    return min((_fit(layout, tensors) for layout in layouts), key=lambda fit: sum(fit.flaws))


def _fit(layout: ModelLayout, tensors: Mapping[str, NamedTensor]) -> _Fit:
    base, loaded, misshapen, unused = f"{layout.base_prefix}.", set[str](), [], []
    for key, tensor in tensors.items():
        names = (key, key.removeprefix(base), base + key)
        if name := next((name for name in names if name in layout.shapes), None):
            loaded.add(name)
            if tensor.shape != layout.shapes[name]:
                misshapen.append(f"{key} is {list(tensor.shape)}, not {list(layout.shapes[name])}")
        elif not _matches(layout.may_add, key):
            unused.append(key)
    loaded.update(*(keys for keys in layout.tied if keys & loaded))
    missing = [key for key in layout.shapes if key not in loaded and not _matches(layout.may_lack, key)]
    return _Fit(layout.architecture, missing, misshapen, unused)


def _better_prefix(layouts: Sequence[ModelLayout], source: Contents, fit: _Fit) -> tuple[str, _Fit] | None:
    """Try the prefixes that most often stand before one of the model's names."""
    wanted, counts = {key for layout in layouts for key in layout.shapes}, collections.Counter[str]()
    for key in source.tensors:
        starts = (0, *(match.end() for match in re.finditer("[.:]", key)))
        counts.update(key[:start] for start in starts if key[start:] in wanted)
    likeliest = [prefix for prefix, _ in counts.most_common(_PREFIXES_TRIED)]
    fits = []
    # A model in several files needs a prefix without a file's name.
    for prefix in dict.fromkeys([*likeliest, *(prefix.partition(":")[2] for prefix in likeliest)]):
        with contextlib.suppress(FastCkptError):  # It gives two tensors one name.
            fits.append((prefix, _best_fit(layouts, renamed(source, prefix))))
    best = min(fits, key=lambda tried: tried[1].flaws, default=None)
    return best if best and len(best[1].missing) < len(fit.missing) else None


def _matches(patterns: Iterable[str], key: str) -> bool:
    return any(re.search(pattern, key) for pattern in patterns)


def _some(names: Sequence[str]) -> str:
    return "; ".join(names[:_NAMES_SHOWN]) + ("; ..." if len(names) > _NAMES_SHOWN else "")
