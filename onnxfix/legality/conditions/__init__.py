"""Questions about a node that both quirks and passes ask. None of them belongs to one runtime."""
