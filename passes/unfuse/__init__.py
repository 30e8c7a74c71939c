"""Undoing the fused operators that ONNX Runtime writes."""
