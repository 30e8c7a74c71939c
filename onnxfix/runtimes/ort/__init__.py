"""ONNX Runtime: its releases, loader, optimizer and messages, and a folder for each of its execution providers."""
