"""The command-line flags, derived from the settings."""

import argparse
import difflib
import re
from collections.abc import Sequence

from ..config import ENABLE_VARIABLE, SETTINGS, FastCkptConfig, is_enabled_by_variable
from ..errors import ConfigError
from ..patching import switch_state
from ..util.notices import warn_once

ENABLE_FLAG = "--fast-ckpt"
_FLAGS = {f"{ENABLE_FLAG}-{name.replace('_', '-')}": name for name in SETTINGS}
_DESTINATION = "fast_ckpt"


def add_to(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("fast-ckpt")
    enable_help = (
        f"Save and load through megatron-fast-ckpt, and log every save. Same as {ENABLE_VARIABLE}=1."
    )
    group.add_argument(ENABLE_FLAG, action="store_true", default=argparse.SUPPRESS, help=enable_help)
    for flag, name in _FLAGS.items():
        field = SETTINGS[name]
        default = "" if field.default is None else f" Default: {field.default}."
        optional = (
            {"nargs": "?", "const": "on"} if isinstance(field.default, bool) or name == "asynchronous" else {}
        )
        text = field.metadata["help"] + default
        group.add_argument(flag, metavar=name.upper(), default=argparse.SUPPRESS, help=text, **optional)  # type: ignore[arg-type]


def repair_help(parser: argparse.ArgumentParser) -> None:
    """Megatron 0.18 to 0.20 have bare percent signs in their texts, on which `--help` crashes."""
    for action in parser._actions:
        if action.help:
            action.help = re.sub(r"%%|%(?!\()", "%%", action.help)


def remove_from(arguments: argparse.Namespace) -> None:
    """Megatron stores its arguments in each checkpoint, which should show no trace of the plugin."""
    for name in [name for name in vars(arguments) if name.startswith(_DESTINATION)]:
        delattr(arguments, name)


def requested_config(argv: Sequence[str]) -> FastCkptConfig | None:
    """The settings if the plugin is asked for. Read from `argv`, as `--yaml-cfg` drops parsed flags."""
    for flag in (word.partition("=")[0] for word in argv if word.startswith((ENABLE_FLAG, "--fast_ckpt"))):
        if flag != ENABLE_FLAG and flag not in _FLAGS:
            nearest = difflib.get_close_matches(flag, [ENABLE_FLAG, *_FLAGS], n=1, cutoff=0)[0]
            raise ConfigError(f"unknown flag {flag}; the nearest valid name is {nearest}")
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    add_to(parser)
    try:
        given = vars(parser.parse_known_args(argv)[0])
    except argparse.ArgumentError as error:
        raise ConfigError(str(error)) from None
    if given.pop(_DESTINATION, False) | is_enabled_by_variable():
        switch_state.asked |= any(word.startswith(ENABLE_FLAG) for word in argv)
        return FastCkptConfig(
            **{name.removeprefix(f"{_DESTINATION}_"): value for name, value in given.items()}
        )
    if given:
        warn_once(f"{ENABLE_FLAG}-* settings have no effect without {ENABLE_FLAG} or {ENABLE_VARIABLE}=1")
    return None
