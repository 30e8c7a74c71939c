"""An unrolled recurrent layer computes what the CPU's kernel does."""

import numpy as np
import pytest

from tests.helpers import ops
from tests.passes.single_nodes import assert_rewritten, floats, reseed, single_node

setup_function = reseed
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
HARD = {"activation_alpha": [0.3, 0.1], "activation_beta": [0.4, 0.6]}
FORMS = [
    ("RNN", {"activations": ["Relu", "Sigmoid"]}),
    ("RNN", {"clip": 0.7}),
    ("GRU", {}),
    ("GRU", {"clip": 0.7, "linear_before_reset": 1}),
    ("GRU", {"activations": ["HardSigmoid", "Relu", "HardSigmoid", "Softsign"], **HARD}),
    ("LSTM", {}),
    ("LSTM", {"clip": 0.7}),
    ("LSTM", {"input_forget": 1}),
    ("LSTM", {"activations": ["HardSigmoid", "Tanh", "Softsign"] * 2}),
]


@pytest.mark.parametrize(("op_type", "settings"), FORMS, ids=str)
def test_both_directions_of_sequences_with_their_own_lengths(op_type, settings):
    rows, is_lstm = 2 * GATES[op_type], op_type == "LSTM"
    weights = [floats(2, rows, 5), floats(2, rows, 2), floats(2, 2 * rows)]
    operands = [floats(2, 4, 5), *weights, np.int32([2, 1, 0, 2]), floats(2, 4, 2)]
    operands += [floats(2, 4, 2), floats(2, 6)] * is_lstm
    layer = single_node(
        op_type, operands, fed=(0, 4, 5), outputs=2 + is_lstm, hidden_size=2, direction="bidirectional", **settings
    )
    assert op_type not in ops(assert_rewritten(*layer, "cuda@1.32"))
