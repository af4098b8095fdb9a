"""One module per checkpoint format. `runs/kinds.py` lists them, and finds the one that a path has."""
