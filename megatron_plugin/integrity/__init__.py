"""Tells a checkpoint's format, and whether it is whole."""
