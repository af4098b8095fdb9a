"""Whether the switch is on in this process. The flag's hooks ask, and sit below the switch."""

on = False
by_variable = False  # rather than by `install()` alone
used = False  # whether a save or a load has come through it
