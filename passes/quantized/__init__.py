"""Passes for quantized models.

They split fused quantized operators, compute them in floats where there is no kernel, and convert between signed and
unsigned types. A repair belongs here if it deals with scales, zero points or packed weights. In this package, *codes*
are the integers of a quantized tensor, which stand for `(codes - zero_point) * scale`.
"""
