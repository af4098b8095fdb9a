"""Keeps the dotted names that configs and pickles may hold."""

from ..dcp.reader import FastReader

__all__ = ["FastReader"]
