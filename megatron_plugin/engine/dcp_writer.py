"""Keeps the dotted name that configs may hold."""

from ..strategies.dcp_writer import FastWriter

__all__ = ["FastWriter"]
