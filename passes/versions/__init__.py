"""Converts nodes between opsets without changing their meaning.

Each operator version that changes more than its types needs a `Step` in some module's `STEPS` list. The step's `down`
function rewrites a node for the opset before that version, and `up` does the reverse. Either returns None if the node
needs no change. The passes for the versions of local functions are here too.
"""
