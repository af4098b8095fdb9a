"""The settings that a job would get from this environment, and where each comes from."""

import os
from typing import Any

from ...config import ENABLE_VARIABLE, SETTINGS, FastCkptConfig, is_enabled_by_variable, origins
from ...errors import ConfigError
from ...util.notices import collected_warnings


def examine() -> tuple[FastCkptConfig | None, dict[str, Any]]:
    """There is no config if a setting is bad."""
    config, is_on, errors, values = None, False, [], {}
    with collected_warnings() as warnings:
        try:
            is_on = is_enabled_by_variable()
        except ConfigError as error:
            errors.append(str(error))
        try:
            config, given = FastCkptConfig(), origins()
            values = {
                name: {"value": getattr(config, name), "origin": given.get(name, "default")}
                for name in SETTINGS
            }
        except ConfigError as error:
            errors.append(str(error))
    return config, {
        "variable": os.environ.get(ENABLE_VARIABLE),
        "is_on": is_on,
        "values": values,
        "warnings": list(warnings.values()),
        "errors": errors,
    }
