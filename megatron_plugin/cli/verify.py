"""`fast-ckpt verify`: reads every shard and compares it with its CRC."""

import argparse

from . import survey
from .terminal import say, show_json

add_arguments = survey.add_arguments


def run(arguments: argparse.Namespace) -> int:
    result = survey.survey(arguments.path, contents=True)
    if arguments.json:
        show_json(result.as_json(lambda verdict: {"items_without_crc": verdict.checkup.unchecked}))
        return result.exit_status
    result.show_checkpoint_findings()
    for verdict in result.verdicts:
        count = verdict.checkup.unchecked
        unchecked = f", but the values of {count} item(s) have no CRC and were not checked" if count else ""
        say(
            f"{verdict.name}: {verdict.status}{unchecked}",
            "green" if verdict.status == survey.WHOLE else "red",
        )
    result.show_run_findings()
    return result.exit_status
