"""Paths, threads, warnings and torch's private names."""
