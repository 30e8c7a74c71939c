"""The reference outputs that a result is compared with, and what computes them."""
