"""Opset steps: how each operator version is crossed without changing its meaning."""
