"""Makes a report fit to paste into a bug."""

import os
import re
from typing import Any

from ...errors import without_secrets

_SECRET_NAME = re.compile("KEY|TOKEN|SECRET|PASS|CREDENTIAL|AUTH|CONNECTION_STRING", re.IGNORECASE)
_SHORTEST_SECRET = 8  # Shorter values are switches, such as that of TOKENIZERS_PARALLELISM.


def masked(value: Any) -> Any:
    """Hide credentials in URLs, and the values of secret variables, which a trainer's error may quote."""
    if isinstance(value, dict):
        return {key: masked(member) for key, member in value.items()}
    if isinstance(value, list):
        return [masked(member) for member in value]
    if not isinstance(value, str):
        return value
    secrets = [secret for name, secret in os.environ.items() if _SECRET_NAME.search(name)]
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _SHORTEST_SECRET:
            value = value.replace(secret, "***")
    return without_secrets(value)
