"""The record of LSTM, GRU and plain recurrent layers, which are all one op."""

from typing import Any

from conformance.ops import FLOATS, Fixed, NhwcRegion, Setup, integers, normal, op, paddle

_GATES = {"LSTM": 4, "GRU": 3, "RNN_TANH": 1, "RNN_RELU": 1}
_FEATURES, _HIDDEN = 5, 6


@op(
    "rnn",
    error="products",
    axes={"mode": list(_GATES), "layers": [1, 2], "both": [False, True], "lengths": [False, True], "steps": [4]},
    dtypes=FLOATS,
    dynamic=["n", "nd"],
    fixed=[Fixed("long", {"steps": 200, "both": True}, ["fp32", "fp16"])],
    without=[NhwcRegion],
)
def rnn(case: Setup) -> Any:
    steps, batch, directions = case.extent("d", case.steps), case.extent("n", 3), 1 + case.both
    rows, cells = _GATES[case.mode] * _HIDDEN, case.layers * directions
    case.sums(directions * _HIDDEN + _HIDDEN)
    x = case.input("x", (steps, batch, _FEATURES))
    states = [case.input(name, (cells, batch, _HIDDEN)) for name in ("hidden", "cell")[: 1 + (case.mode == "LSTM")]]
    weights, biases = [], []
    for cell in range(cells):
        features = _FEATURES if cell < directions else directions * _HIDDEN
        for name, columns in (("input", features), ("state", _HIDDEN)):
            weights.append(case.weight(f"{name}_weight{cell}", (rows, columns), normal(0.35)))
            biases.append(case.weight(f"{name}_bias{cell}", (rows,), normal(0.35)))
    lengths = case.input("lengths", (batch,), integers(1, steps + 1), dtype="int32") if case.lengths else None
    settings = (0.0, case.both, _FEATURES, _HIDDEN, case.layers, case.mode, 0, True)
    output, _, last_states = paddle._C_ops.rnn(
        x, states, weights + biases, lengths, paddle.zeros([1], "uint8"), *settings
    )
    return [output, *last_states]
