"""Whether outputs match."""
