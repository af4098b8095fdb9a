"""Whether our writer and reader serve a path, or the framework's own."""

from ..config import FastCkptConfig
from ..stores import Store, store_at, why_unserved
from ..util.notices import warn_once
from ..util.paths import Location


def served_store(directory: Location, config: FastCkptConfig) -> Store | None:
    if not (store := store_at(directory, config.timeout)):
        warn_once(f"{why_unserved(directory)}. It is left to the framework's own code, unchecked", key="url")
    return None if config.backend == "stock" else store


def one_directory(directory: Location | None, path: Location | None, config: object) -> Location:
    """Stock's classes call it `path`, and take other options in the place of our `config`."""
    if not isinstance(config, FastCkptConfig | None):
        raise TypeError(f"config must be a FastCkptConfig, not {config!r}: give stock's options by name")
    if (directory is None) == (path is None):
        raise TypeError("give the checkpoint's directory once, as the first argument or as path=")
    return directory or path or ""
