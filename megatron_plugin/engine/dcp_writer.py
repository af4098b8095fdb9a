"""Keeps the dotted name that configs may hold."""

from ..dcp.writer import FastWriter

__all__ = ["FastWriter"]
