"""Element types: running a node in another one, and tidying the Casts that result."""
