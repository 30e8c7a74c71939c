"""Conditions on a node that both quirks and passes test. Passes must not import from a runtime, so these are here."""
