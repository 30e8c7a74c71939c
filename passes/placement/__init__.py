"""Passes that remove copies between the host and the device.

They move work from one side to the other, given the `Layout` that predicts where each node will run. A pass that
replaces a single operator for lack of a kernel belongs in `operators`.
"""
