"""For a trainer whose job is a function `train(directory, plugin, seen, **arguments)` in a module."""

from pathlib import Path
from typing import Any, ClassVar

from tests.adapters.driver import Driver, Options, Ranks
from tests.nemo_plugin.runs import Runner


class ForkedDriver(Driver):
    """One process imports the module `jobs`, and forks the ranks of every job."""

    jobs: ClassVar[str]

    def __init__(self) -> None:
        self._runner = Runner(self.jobs)

    def run(self, home: Path, options: Options, **arguments: Any) -> Ranks:
        return self._runner(
            home,
            ranks=self.ranks,
            plugin=False,
            variables=options.variables,
            nodes=options.nodes,
            faults={"delay_s": options.write_delay_s} | options.faults,
            **arguments,
        )

    def close(self) -> None:
        self._runner.close()
