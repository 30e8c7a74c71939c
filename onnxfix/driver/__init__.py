"""Drives a repair: read the model, rewrite it until it is legal, run a temporary copy, and repeat if that fails."""
