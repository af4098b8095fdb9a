"""Reads the `config.json` that an export puts beside its weights for transformers."""

import json
from typing import Any, NamedTuple

from ...errors import FastCkptError
from ..discover import place_of

CONFIG_FILE = "config.json"
_MAX_BYTES = 64 << 20
_DTYPE_KEYS = ("dtype", "torch_dtype")  # The second is the name before transformers 4.56.


class ModelConfig(NamedTuple):
    settings: dict[str, Any]
    content: bytes
    notes: list[str]


def read_config(path: str, dtype: str | None) -> ModelConfig:
    """`path` is the file or its directory. `dtype` is the one that the export casts to."""
    place = place_of(path)
    if place.store.entries() is not None:
        place = place.child(CONFIG_FILE)
    if not place.parent.exists(place.name):
        raise FastCkptError(
            f"{place.path} does not exist. --config takes a local {CONFIG_FILE} or its directory"
        )
    if len(content := place.parent.read(place.name, _MAX_BYTES + 1)) > _MAX_BYTES:
        raise FastCkptError(f"{place.path} exceeds the limit of {_MAX_BYTES >> 20} MiB for a config")
    try:
        # transformers reads only UTF-8 without a byte order mark, which some editors don't write.
        settings = json.loads(text := content.decode(json.detect_encoding(content)))
    except (ValueError, RecursionError) as error:
        raise FastCkptError(f"{place.path} is not valid JSON: {error}") from None
    if not isinstance(settings, dict):
        raise FastCkptError(f"{place.path} is no model's config, as it holds no JSON object")
    if not dtype or not _set_dtype(settings, dtype):
        return ModelConfig(settings, text.encode(), [])
    note = f"The copy of {CONFIG_FILE} has the dtype {dtype}, or from_pretrained would cast the weights back"
    return ModelConfig(settings, json.dumps(settings, indent=2).encode() + b"\n", [note])


def _set_dtype(settings: dict[str, Any], dtype: str) -> bool:
    """Return whether anything has changed. A model with several towers has a config for each."""
    configs = [settings, *(inner for inner in settings.values() if isinstance(inner, dict))]
    stale = [
        (config, key) for config in configs for key in _DTYPE_KEYS if config.get(key) not in (None, dtype)
    ]
    for config, key in stale:
        config[key] = dtype
    return bool(stale)
