"""Quirks of the CPU provider alone. The `QUIRKS` of each module are collected automatically."""
