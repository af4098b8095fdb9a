"""Reads a YAML or JSON settings file into a mapping of names to unparsed values."""

import codecs
import json
import os
import re
from collections.abc import Iterable
from typing import Any

from .errors import ConfigError, describe


def read_config_file(path: str) -> dict[str, Any]:
    try:
        with open(os.path.expanduser(path), "rb") as file:
            content = file.read()
        utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        settings = _parse(content.decode("utf-16" if utf16 else "utf-8-sig"))
    except UnicodeError as error:
        raise ConfigError(f"the config file {path} is not UTF-8 or UTF-16 text: {error}") from None
    except (OSError, ValueError, RecursionError) as error:
        raise ConfigError(f"cannot read the config file {path}: {describe(error)}") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"the config file {path} must hold `name: value` lines or a JSON object")
    return settings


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
        return json.loads(text, object_pairs_hook=_mapping)  # JSON may hold tabs, which YAML refuses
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
        root = yaml.compose(text, Loader=yaml.SafeLoader)
        return {} if root is None else plain(root)
    except yaml.YAMLError as error:
        cause = " ".join(str(error).replace('in "<unicode string>", ', "at ").replace("^", "").split())
        raise ValueError(f"neither JSON nor YAML: {hints}{cause}") from None
