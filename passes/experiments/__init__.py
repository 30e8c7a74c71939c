"""Other ways to say the same, for a node that has failed in a trial and that no table knows anything against."""
