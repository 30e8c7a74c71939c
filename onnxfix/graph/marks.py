"""Keys in `meta` by which the reader tells the passes what the IR cannot hold."""

# On the model.
PINNED_NAMES = "onnxfix.pinned_names"  # set[str]: values that its training graphs refer to
FILE_FAULTS = "onnxfix.file_faults"  # list[tuple[str, str]]: (what, where); saving anew cures each
RENAMED = "onnxfix.renamed"  # list[tuple[str, bool]]: (a name defined twice, whether its readers are ambiguous)

# On a tensor.
EXTERNAL = "onnxfix.external"  # it came from an external data file

# On a value.
FROZEN_INPUT = "onnxfix.frozen_input"  # an initializer that is listed as an input only because IR 3 demands it
