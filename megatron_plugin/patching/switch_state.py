"""Whether the switch is on in this process. The flag's hooks ask, and sit below the switch."""

on = False
by_variable = False  # rather than by `install()` alone
used = False  # whether a save or a load has come through it
asked = False  # whether the job names the plugin itself, by the flag, the callback or Bridge's manager


def is_unasked() -> bool:
    """Whether only the switch brought the plugin here, so that what stock finishes must finish."""
    return on and not asked
