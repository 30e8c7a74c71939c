"""Converts a model that ONNX Runtime saved in its CPU-specific NCHWc layout back to NCHW.

NCHWc stores channels in blocks of 8 or 16, depending on the CPU. `blocked_tensors` traces the layout through the graph,
`block_size` works out the block size, and `unpack` holds the pass.
"""
