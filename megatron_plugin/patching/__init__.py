"""Attaches our code to a framework's, after checking that it fits."""
