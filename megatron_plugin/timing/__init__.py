"""Stopwatch, records and sinks. Knows no training framework."""
