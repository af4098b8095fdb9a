"""Keeps the dotted name that configs may hold."""

from ..dcp.reader import FastReader

__all__ = ["FastReader"]
