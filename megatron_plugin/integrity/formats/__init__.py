"""One module per checkpoint format. `integrity/kinds.py` lists them, and finds the one that a path has."""
