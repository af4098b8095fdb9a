"""Keeps the dotted names that configs and pickles may hold."""

from ..mcore.timed import PendingSave, async_save_and_time, save_and_time

__all__ = ["PendingSave", "async_save_and_time", "save_and_time"]
