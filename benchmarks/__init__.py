"""Long measurements. `docs/figures.md` has their current results."""
