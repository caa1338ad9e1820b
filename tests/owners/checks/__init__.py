"""The checks of `check.py`, and the owners' tools that they run."""
