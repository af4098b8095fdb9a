"""Bytes and files. Knows torch, and no training framework."""
