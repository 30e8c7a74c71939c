"""Nodes that exceed a limit of the target, such as on axes or buffers. The problem carries the number."""
