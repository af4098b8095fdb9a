"""Keeps the dotted names that configs and pickles may hold."""

from ..mcore.save import FastSaveStrategy

__all__ = ["FastSaveStrategy"]
