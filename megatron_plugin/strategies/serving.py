"""Whether our writer and reader serve a path, or the framework's own."""

from ..config import FastCkptConfig
from ..notices import warn_once
from ..paths import Location
from ..stores import Store, store_at


def served_store(directory: Location, config: FastCkptConfig) -> Store | None:
    if not (store := store_at(directory, config.timeout)):
        warn_once(f"{directory} is a URL; the framework's own code saves and loads it, unchecked", key="url")
    return None if config.backend == "stock" else store
