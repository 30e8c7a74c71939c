"""Quirks of the WebGPU provider alone. The `QUIRKS` of each module are collected automatically."""

NO_SHADER = "raw_hash_map<>::at"  # the only error that a shader which does not compile gives
