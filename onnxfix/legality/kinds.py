"""The kinds of problem that a pass of their own repairs. `onnxfix/explain/` describes every kind."""

COPY, MISPLACED, CONTROL_FLOW = "copy", "on-cpu-by-choice", "control-flow"
OBSERVED = "observed"  # as a pass's `only_for`: no table calls for it, and only a trial can tell whether it helps
NO_KERNEL = "no-kernel"
OPTIMIZER_BUG = "optimizer-bug"
# The kinds of fault that have a pass of their own, which would only add work on any other.
CONV_CHANNELS, FLASH_ATTENTION, PARTIAL_SUMS = "conv-channels", "flash-attention", "partial-sums"
LACKING_TYPE = "lacking-type"
QUANTIZED_FORM = "quantized-form"
NEEDS_CONSTANT = "needs-constant"
NEEDS_PLUGIN = "needs-plugin"
UNEVEN_BRANCHES, UNSTATED_CONDITION = "uneven-branches", "unstated-condition"
TOO_MANY_AXES = "too-many-axes"
SATURATION = "int8-saturation"
ADAPTER_LIMIT = "adapter-limit"
READ_BACK = "read-back"
