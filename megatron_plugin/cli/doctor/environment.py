"""The versions here, and whether the variable reaches a new Python process at all."""

import os
import platform
import subprocess
import sys
from typing import Any

from ...config import ENABLE_VARIABLE
from ...errors import FastCkptError
from .. import version

_ASK = "import sys; sys.exit('megatron_plugin.switch' not in sys.modules)"


def examine(timeout: float) -> dict[str, Any]:
    variables = os.environ | {ENABLE_VARIABLE: "1"}
    try:
        asked = subprocess.run(
            [sys.executable, "-c", _ASK], env=variables, capture_output=True, timeout=timeout
        )
    except subprocess.TimeoutExpired:
        raise FastCkptError(f"{sys.executable} did not start in {timeout:g} s; raise --timeout") from None
    return {
        "fast_ckpt": version(),
        "python": platform.python_version(),
        "executable": sys.executable,
        "system": platform.platform(),
        "variable_works": asked.returncode == 0,
    }
