"""The targets that a user supplies: a runner script, a command, or a profile that was learned from one of them."""
