"""Keeps the dotted names that configs and pickles may hold."""

from ..dcp.writer import FastWriter

__all__ = ["FastWriter"]
