"""Passes that split or reshape a node that exceeds a numeric limit of the target, such as on rank or buffer size.

A pass gets the target's number from `Builder.limit`, so that it serves any runtime with that kind of limit.
"""
