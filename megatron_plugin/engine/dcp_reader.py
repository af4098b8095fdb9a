"""Keeps the dotted name that configs may hold."""

from ..strategies.dcp_reader import FastReader

__all__ = ["FastReader"]
