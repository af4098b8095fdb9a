"""Asks the callback whether it fits this NeMo, on trainers that never run."""

import nemo.lightning

from megatron_plugin.trainers.lightning.fit import idle_trainer

from .callback import AddedByTheSwitch


def check_fit() -> None:
    AddedByTheSwitch.add_to(idle_trainer())
    if strategy := getattr(nemo.lightning, "MegatronStrategy", None):  # NeMo 3 has none.
        AddedByTheSwitch.add_to(idle_trainer(strategy()))
