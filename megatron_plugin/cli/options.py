"""Makes argparse accept values as the settings do."""

import argparse
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")


def typed(parse: Callable[[str], T]) -> Callable[[str], T]:
    """An argparse `type` from a parser of `values`, keeping what it says that it expected."""

    def convert(text: str) -> T:
        try:
            return parse(text)
        except (ValueError, OverflowError) as error:
            raise argparse.ArgumentTypeError(f"{text!r}: expected {error}") from None

    return convert
