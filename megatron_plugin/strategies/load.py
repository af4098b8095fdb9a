"""Keeps the dotted names that configs and pickles may hold."""

from ..mcore.load import FastLoadStrategy

__all__ = ["FastLoadStrategy"]
