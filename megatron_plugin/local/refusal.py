"""What happens to a job for which `local_dir` can't work. NeMo 3 imports this, and has no Megatron."""

from ..errors import ConfigError
from ..patching import switch_state
from ..util.notices import warn_once


def refuse_tier(error: ConfigError) -> None:
    """Raises, unless only the switch brought the plugin here: then `local_dir` is meant for other jobs."""
    if not switch_state.is_unasked():
        raise error
    warn_once(f"{error}. This job makes no local checkpoints", key="no local tier")
