"""A file or directory that a command looks at."""

import os
import re
from typing import NamedTuple

from ..stores import Store


class Place(NamedTuple):
    parent: Store
    name: str
    path: str  # starts as the user wrote it

    @property
    def store(self) -> Store:
        return self.parent.child(self.name)

    def child(self, name: str) -> "Place":
        return Place(self.store, name, os.path.join(self.path, name))


def natural_order(path: str) -> list[str]:
    """Step 9 comes before step 10."""
    return [re.sub("[0-9]+", lambda number: number[0].zfill(20), part) for part in path.split("/")]
