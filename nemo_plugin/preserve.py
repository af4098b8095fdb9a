"""Keeps damaged checkpoints out of the reach of NeMo's rotation."""

import itertools
import os
import shutil

from megatron_plugin.errors import describe


def preserve(locations: list[str]) -> str:
    """Hard-link them into a directory beside their own. Returns what to tell the user."""
    aside = f"{os.path.dirname(locations[0])}-damaged"  # NeMo takes every directory inside for a checkpoint
    try:
        os.makedirs(aside, exist_ok=True)
        for location in locations:
            source, copy = os.path.realpath(location), os.path.join(aside, os.path.basename(location))
            if os.path.isdir(source):
                shutil.copytree(source, copy, copy_function=_link, dirs_exist_ok=True)
            else:
                _link(source, copy)
    except OSError as error:
        return f"Copy the damaged files before NeMo rotates them out; linking them failed: {describe(error)}"
    return f"The damaged files are also linked in {aside}, where NeMo does not rotate them out."


def _link(source: str, copy: str) -> None:
    """An earlier restart may have linked it already, or another checkpoint of the same name."""
    for name in itertools.chain([copy], (f"{copy}.{number}" for number in itertools.count(1))):
        if not os.path.lexists(name):
            return os.link(source, name)
        if os.path.samefile(source, name):
            return
