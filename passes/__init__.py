"""The repairs, grouped by cause."""
