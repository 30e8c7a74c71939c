"""Runs the result against the original, and in the target's runtimes. Start at `rules.py`, then `verifier.py`."""
