"""Passes that rewrite a fused operator as simpler standard ones.

Most of these operators are ONNX Runtime's own, written by its optimizers or by model builders. The standard Attention
and RotaryEmbedding are here too, since they share the code. Fused quantized operators belong in `passes.quantized`.
"""
