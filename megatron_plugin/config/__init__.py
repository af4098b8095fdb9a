"""The one list of settings. Flags, variables and the config file derive from it."""

import dataclasses
import os
from collections.abc import Callable, Mapping
from typing import Any

from ..errors import ConfigError
from ..util.notices import warn_once
from . import deepspeed as deepspeed_settings
from . import values
from .file import BLOCK, read_config_file

ENABLE_VARIABLE = "FAST_CKPT"
FILE_VARIABLE = "FAST_CKPT_CONFIG"
FOLLOW_VARIABLE = "FAST_CKPT_FOLLOW"
BACKENDS = ("auto", "direct", "buffered", "stock")
_MIN_BLOCK_SIZE, _MAX_BLOCK_SIZE = 64 << 10, 1 << 30
_MAX_WRITERS = 1024


def _backend(value: object) -> str:
    name = values.word(value)
    if name not in BACKENDS:
        hint = f"; the nearest is {values.nearest(name, BACKENDS)}" if name else ""
        raise ValueError(f"one of {', '.join(BACKENDS)}{hint}")
    return name


def _block_size(value: object) -> int:
    nbytes = values.size(value)
    if not _MIN_BLOCK_SIZE <= nbytes <= _MAX_BLOCK_SIZE:
        raise ValueError("a size from 64KiB to 1GiB")
    return nbytes


def _threads(value: object) -> int:
    if values.count(value) > _MAX_WRITERS:
        raise ValueError(f"a whole number from 1 to {_MAX_WRITERS}")
    return values.count(value)


def _keep(value: object) -> int | None:
    return None if values.word(value) in ("off", "false") else values.count(value)


def _on_or_off(value: object) -> str:
    try:
        return "on" if values.switch(value) else "off"
    except ValueError:
        raise ValueError("auto, on or off") from None


def _replicas(value: object) -> int:
    return 0 if str(value).strip() == "0" else values.count(value)


def _setting(default: Any, parse: Callable[[Any], Any], help: str) -> Any:
    return dataclasses.field(default=default, metadata={"parse": parse, "help": help})


@dataclasses.dataclass(frozen=True, init=False)
class FastCkptConfig:
    """The plugin's settings, which docs/settings.md lists.

    Args:
        **settings: Any of the fields below. One that is left out comes from its `FAST_CKPT_*` variable,
            then from the file that `FAST_CKPT_CONFIG` names. The value `"auto"` asks for the default.

    Raises:
        ConfigError: A name is unknown, or a value is bad.

    Example:
        strategy = FastSaveStrategy(FastCkptConfig(writers=4, block_size="8MiB"))
    """

    backend: str = _setting("auto", _backend, "auto, direct (O_DIRECT), buffered, or stock (only timed).")
    writers: int | None = _setting(None, _threads, "Writer threads per rank: the I/O queue depth.")
    intra_op_parallelism: int | None = _setting(None, _threads, "Torch intra-op threads in each writer.")
    cpu_fraction: float = _setting(0.5, values.fraction, "Share of the CPUs that saving may use.")
    block_size: int = _setting(4 << 20, _block_size, "Bytes per write.")
    files_per_rank: int | None = _setting(None, values.count, "Data files that each rank writes, at most.")
    staging_limit: int | None = _setting(None, values.size, "Cap on each rank's host memory for blocks.")
    keep_staging: bool = _setting(True, values.switch, "Keep an async save's memory for the next save.")
    # Under Megatron's 10 minutes, after which NCCL's watchdog ends the job without naming a rank.
    timeout: float = _setting(480.0, values.duration, "Longest time without progress before a save fails.")
    log_file: str | None = _setting(None, values.path, "The JSON Lines log; by default beside checkpoints.")
    fallback: bool = _setting(
        True, values.switch, "Resume from an older checkpoint if the newest is damaged."
    )
    keep: int | None = _setting(None, _keep, "Delete all but this many checkpoints (not under NeMo).")
    local_dir: str | None = _setting(None, values.path, "A directory on each node's own disk or RAM disk.")
    local_interval: int = _setting(10, values.count, "Steps between local saves.")
    replicas: int = _setting(1, _replicas, "Copies of a local save on other nodes.")
    asynchronous: str = _setting(
        "auto", _on_or_off, "Write beside training: on, off, or auto (the trainer's)."
    )
    check_resume: bool = _setting(False, values.switch, "Compare the resumed state with the checkpoint.")

    def __init__(self, **settings: Any) -> None:
        chosen = {**_from_file(), **_from_variables(), **_parse(settings, "")}
        for name, field in SETTINGS.items():
            object.__setattr__(self, name, chosen.get(name, field.default))
        if self.staging_limit is not None and self.staging_limit < self.block_size:
            raise ConfigError(
                f"staging_limit={self.staging_limit} is less than one block (block_size={self.block_size} "
                "bytes): raise the limit or lower block_size"
            )


SETTINGS = {field.name: field for field in dataclasses.fields(FastCkptConfig)}


def variable_for(name: str) -> str:
    return f"{ENABLE_VARIABLE}_{name.upper()}"


def origins() -> dict[str, str]:
    """Return the variable, or else the config file, that gives each setting which either of them gives."""
    in_file = dict.fromkeys(_from_file(), os.environ.get(FILE_VARIABLE, "").strip())
    return in_file | {name: variable_for(name) for name in _from_variables()}


def is_enabled_by_variable() -> bool:
    value = os.environ.get(ENABLE_VARIABLE, "").strip()
    try:
        return bool(value) and values.switch(value)
    except ValueError as error:
        raise ConfigError(f"bad value {ENABLE_VARIABLE}={value!r}: expected {error}") from None


def _parse(settings: Mapping[str, Any], source: str) -> dict[str, Any]:
    parsed = {}
    for name, value in settings.items():
        if name not in SETTINGS and isinstance(value, dict):
            raise ConfigError(f"unknown block {name}{source}; settings stand alone, or in a {BLOCK} block")
        if name not in SETTINGS:
            raise ConfigError(
                f"unknown setting {name}={value!r}{source}; "
                f"the nearest valid name is {values.nearest(name, SETTINGS)}"
            )
        if value is None:
            continue
        field = SETTINGS[name]
        try:
            parsed[name] = field.default if values.word(value) == "auto" else field.metadata["parse"](value)
        except (ValueError, OverflowError) as error:
            raise ConfigError(f"bad value {name}={value!r}{source}: expected {error}") from None
    return parsed


def _from_file() -> dict[str, Any]:
    path = os.environ.get(FILE_VARIABLE, "").strip()
    if not path:
        return {}
    settings = read_config_file(path)
    source = f" in the aio block of {path}"
    mapped = _parse(deepspeed_settings.settings_from(settings.pop("aio", None), source, _MAX_WRITERS), source)
    own = _parse(settings, f" in {path}")
    for name in sorted(mapped.keys() & own.keys()):
        if mapped[name] != own[name]:
            warn_once(f"{name}={settings[name]} in {path} overrides the {mapped[name]} of its aio block")
    return mapped | own


def _from_variables() -> dict[str, Any]:
    names = {variable_for(name): name for name in SETTINGS}
    parsed: dict[str, Any] = {}
    for variable, value in os.environ.items():
        if (
            not variable.startswith(f"{ENABLE_VARIABLE}_")
            or variable in (FILE_VARIABLE, FOLLOW_VARIABLE)
            or not value.strip()
        ):
            continue
        if variable not in names:
            nearest = values.nearest(variable, [*names, FILE_VARIABLE, FOLLOW_VARIABLE])
            raise ConfigError(f"unknown variable {variable}={value!r}; the nearest valid name is {nearest}")
        try:
            parsed.update(_parse({names[variable]: value}, f" from {variable}"))
        except ConfigError as error:
            if names[variable] != "backend":
                raise
            # Clusters set this one for all jobs, and automatic is always safe.
            warn_once(f"{error}. Choosing the backend automatically.")
            parsed["backend"] = "auto"
    return parsed
