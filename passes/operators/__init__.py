"""Other ways to compute what a release has no kernel for."""
