"""Holds each quirk to a real release: `python -m onnxfix.recheck VERSION... [--only WORD]`."""
