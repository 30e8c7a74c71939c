"""Installs runtimes into environments of their own, in the cache."""
