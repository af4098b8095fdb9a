"""Stand-ins for Lightning's call of `setup`, and for its sharded saves where no callback serves them."""

import functools
import sys
from typing import Any

from ..dcp.stock_errors import like_stock
from ..distributed.ranks import Ranks
from ..patching.arguments import by_name
from ..patching.fit import NO_ADAPTER, check, leave_to_framework
from ..run.directory import RunOptions
from ..run.trainer_run import TrainerRun
from ..runs.namings import NemoNaming
from ..saving.checkpointer import is_part_of_a_save
from ..trainers.lightning import WANTS_LATEST, shards
from . import saves


def with_callback(original: Any, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    """Without NeMo, a trainer gets the callback only if we can write its checkpoints."""
    will_save = trainer.state.fn == "fit" and trainer.checkpoint_callbacks
    if saves.clock() if will_save else saves.clock_for_a_load():
        try:
            _add_callback(trainer)
        except Exception as error:
            leave_to_framework(error, NO_ADAPTER)
    return original(trainer, *args, **kwargs)


def note_request(original: Any, connector: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Lightning turns "last" into a path before any callback can see what was asked for."""
    setattr(connector, WANTS_LATEST, by_name(original, (connector, *args), kwargs).get("ckpt_path") == "last")
    return original(connector, *args, **kwargs)


def save_shards(original: Any, *args: Any, **kwargs: Any) -> None:
    """Serves Fabric, `pytorch_lightning`, and a strategy that the callback does not know."""
    if is_part_of_a_save() or not fits(original) or not _writes():
        return original(*args, **kwargs)
    if checkpoint := shards.collect(original, *args, **kwargs):
        timing = saves.timing(checkpoint.path, Ranks())
        with timing as timed, like_stock(), _run().step(timed.step, timed.path) as step:
            checkpoint.save_in(step)


def _add_callback(trainer: Any) -> None:
    if "nemo" in sys.modules:
        from nemo_plugin.callback import AddedByTheSwitch

        AddedByTheSwitch.add_to(trainer)
        return
    from ..trainers.lightning.callback import VisitingCallback
    from ..trainers.lightning.fsdp import Fsdp
    from ..trainers.lightning.single_file import SingleFile

    if Fsdp.fits(trainer.strategy) or SingleFile.fits(trainer.strategy):
        VisitingCallback.add_to(trainer)


def _writes() -> bool:
    """A bad setting is raised by the `dcp.save` inside, and so spares a save of a single file."""
    clock = saves.clock_for_a_load()
    return clock is not None and clock.config.backend != "stock"


@functools.cache
def fits(save: Any) -> bool:
    try:
        check("this Lightning", shards.needs(save))
    except Exception as error:
        leave_to_framework(error, "Its meta.pt is not committed together with the shards")
        return False
    return True


@saves.per_thread
def _run() -> TrainerRun:
    """It has no directory, as the script names each checkpoint, and finds and deletes them by itself."""
    return TrainerRun(lambda: RunOptions(None, NemoNaming()), saves.clock())
