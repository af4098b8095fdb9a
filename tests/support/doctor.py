"""Runs `fast-ckpt doctor` in this process, for a few trainers only, as each import takes seconds."""

from unittest import mock

from megatron_plugin.cli.doctor import catalog, trainers
from tests.support import commands


def only(*names):
    return mock.patch.object(trainers, "TRAINERS", [each for each in catalog.TRAINERS if each.name in names])


def report(*arguments, status=0, of=()):
    with only(*of):
        return commands.report("doctor", *arguments, status=status)


def text(*arguments, status=0, of=()):
    with only(*of):
        return commands.command("doctor", *arguments, status=status)


def checks(found, works):
    """The names of the checks of storage with this result."""
    return {name for name, check in found["storage"]["checks"].items() if check["works"] is works}


def statuses(found):
    return {each["name"]: each["status"] for each in found["trainers"] if each["status"] != "not installed"}
