"""Reads a YAML or JSON settings file into a mapping of names to unparsed values.

The file may have any name, and be UTF-8 or UTF-16. A BOM, CRLF, quoted numbers, letter case and `-` for `_`
in names make no difference. A name without a value counts as left out, and a name that is given twice is an
error. The settings may also stand in a `fast_ckpt:` block.
"""

import codecs
import json
import os
import re
import stat
from collections.abc import Iterable
from typing import Any

from ..errors import ConfigError, describe

BLOCK = "fast_ckpt"  # may enclose the settings
MAX_BYTES = 1 << 20
MAX_DEPTH = 20
MAX_CHARACTERS = 10_000  # of all names and values, which messages may quote


def read_config_file(path: str) -> dict[str, Any]:
    try:
        content = _read(os.path.expanduser(path))
        utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        settings = _unwrapped(_parse(content.decode("utf-16" if utf16 else "utf-8-sig")))
    except UnicodeError as error:
        raise ConfigError(f"the config file {path} is not UTF-8 or UTF-16 text: {error}") from None
    except (OSError, ValueError, OverflowError, RecursionError) as error:
        cause = _too_deep() if isinstance(error, RecursionError) else error
        raise ConfigError(f"cannot read the config file {path}: {describe(cause)[:1000]}") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"the config file {path} must hold `name: value` lines or a JSON object")
    return settings


def _unwrapped(settings: Any) -> Any:
    if not isinstance(settings, dict) or BLOCK not in settings:
        return settings
    if not isinstance(block := settings.pop(BLOCK), dict | None):
        raise ConfigError(f"{BLOCK} must hold settings, not {block!r}. FAST_CKPT=1 turns the plugin on")
    return _mapping([*settings.items(), *(block or {}).items()])


def _read(path: str) -> bytes:
    # Every rank reads it, several times. A pipe would block, or be empty the second time.
    if path != os.devnull and stat.S_IFMT(os.stat(path).st_mode) not in (stat.S_IFREG, stat.S_IFDIR):
        raise ConfigError("it is not a regular file")
    with open(path, "rb") as file:
        content = file.read(MAX_BYTES + 1)
    if len(content) > MAX_BYTES:
        raise ConfigError(f"it exceeds the limit of {MAX_BYTES >> 20} MiB")
    return content


def _too_deep() -> ConfigError:
    return ConfigError(f"it is nested beyond the limit of {MAX_DEPTH} levels, or an alias contains itself")


def _too_long() -> ConfigError:
    return ConfigError(
        f"its names and values exceed the limit of {MAX_CHARACTERS:,} characters, with aliases expanded"
    )


def _check_limits(root: Any) -> None:
    """For JSON's values and YAML's nodes, before anything expands an alias."""
    pending, characters = [(root, 0)], 0
    while pending:
        value, depth = pending.pop()
        value = getattr(value, "value", value)
        if isinstance(value, dict | list | tuple):
            members = value.items() if isinstance(value, dict) else value
            pending += [(member, depth + (type(member) is not tuple)) for member in members]
            characters += len(value)
        else:
            characters += len(str(value))
        if depth > MAX_DEPTH:
            raise _too_deep()
        if characters > MAX_CHARACTERS:
            raise _too_long()


def _mapping(pairs: Iterable[tuple[Any, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        name = str(key).strip().lower().replace("-", "_")
        if name in mapping:
            raise ConfigError(f"the config file sets {name} twice")
        mapping[name] = value
    return mapping


def _parse(text: str) -> Any:
    try:
        settings = json.loads(text, object_pairs_hook=_mapping)  # JSON may hold tabs, which YAML refuses
        _check_limits(settings)
        return settings
    except json.JSONDecodeError as error:
        hints = f"as JSON, {error}; " if text.lstrip().startswith("{") else ""
        if comment := re.search(r"(?m)(?:^|\s)(//|/\*)", text):
            hints += f"a comment starts with #, not {comment[1]}; "
    import yaml

    # Text copied from a web page has no-break spaces where YAML needs plain ones.
    text = re.sub(r"(?m)(?:^|(?<=:))[ \xa0]+", lambda spaces: " " * len(spaces[0]), text)

    def plain(node: yaml.Node) -> Any:
        # Scalars stay text: YAML would read `010` as 8 and `1:30` as 90.
        if isinstance(node, yaml.MappingNode):
            return _mapping((key.value, plain(value)) for key, value in node.value)
        if isinstance(node, yaml.SequenceNode):
            return [plain(item) for item in node.value]
        return None if node.tag.endswith(":null") else node.value

    try:
        # The parser is slow, so stop it early.
        depth = 0
        for count, event in enumerate(yaml.parse(text, Loader=yaml.SafeLoader)):
            depth += isinstance(event, yaml.CollectionStartEvent) - isinstance(event, yaml.CollectionEndEvent)
            if depth > MAX_DEPTH or count > MAX_CHARACTERS:
                raise _too_deep() if depth > MAX_DEPTH else _too_long()
        root = yaml.compose(text, Loader=yaml.SafeLoader)
        _check_limits(root)
        return {} if root is None else plain(root)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").replace("^", "").split())
        raise ValueError(f"neither JSON nor YAML: {hints}{cause}") from None
