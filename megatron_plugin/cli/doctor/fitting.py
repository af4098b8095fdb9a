"""Imports one trainer under the switch, and runs the checks that its first save would.

It is the program of a process of its own, because an import may crash or hang. It rewrites a JSON file
before each import, so that the file names the culprit.
"""

import importlib
import importlib.util
import json
import os
import sys
from pathlib import Path
from typing import Any

from ... import switch
from ...errors import describe
from ...patching.fit import NO_ADAPTER, leave_to_framework
from ...util.notices import collected_warnings
from .catalog import TRAINERS, Trainer
from .statuses import ABSENT, FITS, FITS_IN_PART, NO_IMPORT, UNFIT

# Each of these modules has a `check_fit()`.
_ADAPTERS = {
    "nemo": "nemo_plugin.fit",
    "torchtitan": "megatron_plugin.trainers.torchtitan.needs",
    "transformers": "megatron_plugin.trainers.hugging_face.hooks",
    "lightning": "megatron_plugin.trainers.lightning.fit",
    "deepspeed": "megatron_plugin.trainers.deepspeed.hooks",
    "verl": "megatron_plugin.trainers.verl.hooks",
}


class Fitting:
    def __init__(self, trainer: Trainer, answer: Path, *, has_local_tier: bool) -> None:
        self._trainer, self._answer, self._has_local_tier = trainer, answer, has_local_tier
        self._notes: list[str] = []

    def run(self) -> None:
        with collected_warnings() as warnings:
            switch.install()
            status = self._status()
        if status == FITS and warnings:
            status = FITS_IN_PART
        self._write(status=status, version=self._version(), notes=[*warnings.values(), *self._notes])

    def _status(self) -> str:
        trainer = self._trainer
        self._write(doing=f"importing {trainer.package}")
        try:
            spec = importlib.util.find_spec(trainer.package)
            if not spec or not spec.origin:  # A mere directory of that name has no origin.
                return ABSENT
            missing = [name for name in (trainer.package, *trainer.modules) if not self._import(name)]
        except (Exception, SystemExit) as error:
            self._notes.append(describe(error))
            return NO_IMPORT
        others = self._import_optional_modules()
        self._write(doing="checking that it fits")
        for name in others:
            switch.reaches(name)  # It warns, which makes the trainer fit in part.
        if missing:
            leave_to_framework(f"fast-ckpt does not fit this release, which has no {missing[0]}", NO_ADAPTER)
            return UNFIT
        is_reached = [switch.reaches(name) for name in trainer.modules]
        try:
            self._check_adapter()
        except Exception as error:
            leave_to_framework(error, NO_ADAPTER)
            return UNFIT
        return FITS if all(is_reached) else UNFIT

    def _import(self, name: str) -> bool:
        """Return False if this release has no such module."""
        self._write(doing=f"importing {name}")
        try:
            importlib.import_module(name)
        except ModuleNotFoundError as error:
            if not f"{name}.".startswith(f"{error.name}.") or "." not in (error.name or ""):
                raise
            return False
        return True

    def _import_optional_modules(self) -> list[str]:
        """Only some jobs use these, such as verl's for Megatron. Return those that import."""
        imported = []
        for name in switch.routed_modules():
            if name.startswith(f"{self._trainer.package}.") and name not in self._trainer.modules:
                try:
                    if self._import(name):
                        imported.append(name)
                except (Exception, SystemExit) as error:
                    self._notes.append(f"{name} is not checked, as it does not import: {describe(error)}")
        return imported

    def _check_adapter(self) -> None:
        package = self._trainer.package
        if package == "megatron.training":
            from ...training.hooks import hooks

            hooks.check_fit(local_tier=self._has_local_tier)
        elif package == "megatron.bridge":
            from ...switch.adapters import manager_in_place_of

            manager_in_place_of(sys.modules[self._trainer.modules[0]].create_checkpoint_manager)
        elif package in _ADAPTERS:
            importlib.import_module(_ADAPTERS[package]).check_fit()

    def _version(self) -> str | None:
        """The module knows best, as a checkout on the path may hide an installed release."""
        package = self._trainer.package.replace("megatron.training", "megatron.core")
        version = getattr(sys.modules.get(package), "__version__", None)
        return str(version) if version else None

    def _write(self, **answer: Any) -> None:
        (temporary := self._answer.with_suffix(".new")).write_text(json.dumps(answer))
        temporary.replace(self._answer)


if __name__ == "__main__":
    name, answer, local_tier = sys.argv[1:]
    del sys.argv[1:]  # Some packages parse the command line as they are imported.
    (chosen,) = (trainer for trainer in TRAINERS if trainer.name == name)
    Fitting(chosen, Path(answer), has_local_tier=local_tier == "on").run()
    os._exit(0)  # A framework's threads and exit handlers may never end.
