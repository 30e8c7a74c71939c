"""The outputs that a result is held to, and what computes them."""
