"""Invalid models, and headers that a release refuses."""
