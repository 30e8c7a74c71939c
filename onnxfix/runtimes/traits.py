"""The ways in which runtimes differ over a whole file or graph. Passes ask for a trait, and never for a runtime."""

import enum


class Trait(enum.Enum):
    FORGIVES_THE_FILE = "It takes unsorted nodes, repeated initializers and other slips that onnx.checker refuses."
    CHECKS_CALLS = "It refuses a function that returns its own input, and a call with more operands than its function."
    NEEDS_UNIQUE_NODE_NAMES = "It refuses two nodes of one name in a graph."
    NEEDS_UNIQUE_LAYER_NAMES = "It refuses quantizers, Ifs and Loops of one name, even in different branches."
    NEEDS_LOOP_DECLARATIONS = "It refuses a Loop whose body declares no shape for its counter or condition."
    CONFUSES_SHADOWED_NAMES = "A subgraph's initializer can replace an outer value of the same name in a sibling."
    TRUSTS_DECLARED_SHAPES = "It optimizes by the shapes that the file declares, even if they are stale."
    TIES_DIMENSION_NAMES = "It holds input sizes that have one name to be equal."
    OVERRIDES_INITIALIZERS = "It lets a caller override an initializer that is an input, and so does not fold that."
    IMPORTS_OWN_DOMAINS = "It knows its own operators even if the model does not import their domain."
    MERGES_CASTS = "It goes from a float straight to the narrower of two integer types."
    DROPS_WRAPPING_CASTS = "It takes any Cast between integer types for lossless, and drops it before another Cast."
    PREFERS_FLOAT16 = "A float16 model is better off computing in float16 than between Casts to float32."
    COMPUTES_IN_FLOAT16 = "It rounds the result of each float16 node to float16, so that such a model can overflow."
    ACCUMULATES_IN_FLOAT16 = "Its float16 MatMul and Conv round after each term that they add."
    ROUNDS_FLOAT32 = "It computes float32 tensors in float16."
    FUSES_QUANTIZERS = "It takes quantizers together with the node between them, so one alone shows nothing."
    CONSTANTS_BECOME_LAYERS = "Once a node has combined a constant with data, later nodes take it for data too."
    MISTAKES_EMPTY_CONSTANTS = "It returns a scalar for an output that is a constant without elements."
    LACKS_INTEGER_TYPES = "It has no 16-bit or unsigned integers inside a network, and int8 only behind a quantizer."
    READS_PREPACKED_WEIGHTS = "It takes a data file that also holds pre-packed weights."
    FOLLOWS_LINKED_DATA = "It takes a data file that is a link into another folder."
