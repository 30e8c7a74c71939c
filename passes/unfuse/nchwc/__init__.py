"""Undoing the device-specific layouts and copies that ONNX Runtime writes."""
