"""Passes for valid nodes that a runtime's graph optimizer would break, usually by a faulty fusion.

Every pass here has `only_for=OPTIMIZER_BUG`. It writes the node in a form that the optimizer handles correctly, or
inserts a copy so that the fusion no longer matches.
"""
