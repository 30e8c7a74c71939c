"""Finding the node at which a runtime goes wrong."""
