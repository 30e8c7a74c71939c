"""Tries each quirk's example in a real release: `python -m onnxfix.recheck RELEASE... [--only WORD]`."""
