"""Records of branches and loops."""

from typing import Any

from conformance.ops import FLOATS, F, Setup, Variant, integers, normal, op, paddle
from conformance.ops.counts import BY_EXTENT


def _layer(case: Setup, name: str) -> Any:
    weight, bias = case.weight(f"{name}_weight", (6, 6), normal(0.4)), case.weight(f"{name}_bias", (6,), normal(0.3))
    return lambda x: paddle.matmul(x, weight) + bias


def _guarded(case: Setup) -> Any:
    """The first side is invalid unless its condition holds."""
    x = case.input("x", (case.extent("n", 4), 6))
    rows = paddle.shape(x)[0]
    return paddle.static.nn.cond(rows > 2, lambda: x.gather(paddle.to_tensor([2, 0])).sum(0), lambda: -x.sum(0))


def _unequal_sides(case: Setup) -> Any:
    """The sides differ in more than their arithmetic."""
    x, choice = case.input("x", (4, 6)), case.input("choice", (1,), integers(case.taken, case.taken + 1), dtype="int32")

    def looped() -> Any:
        start = [paddle.zeros([1], "int64"), x * 0.5]
        return paddle.static.nn.while_loop(lambda at, _: at < 3, lambda at, y: [at + 1, y.cos()], start)[1]

    def counted() -> Any:
        """Only if it is taken is its size small."""
        return paddle.arange((2 - choice[0]).astype("int64") * 3).astype(x.dtype).sum() + x

    sides = {"loop": (looped, x.sin), "shapes": (lambda: x[:3] * 2, x.sin), "counted": (counted, x.sin)}
    return paddle.static.nn.cond(choice > 0, *sides[case.sides])


_UNEQUAL = Variant(
    "unequal", call=_unequal_sides, over={"sides": ["loop", "shapes", "counted"], "taken": [True, False]}
)


@op(
    "cond",
    axes={"form": ["layers", "two_results", "untouched", "nested", "channels_last"], "taken": [True, False]},
    dtypes=FLOATS,
    dynamic=["n"],
    deep=True,
    saved_as="if",
    variants=[Variant("guarded", call=_guarded, values={"dynamic": "n"}), BY_EXTENT, _UNEQUAL],
)
def cond(case: Setup) -> Any:
    x = case.input("x", (case.extent("n", 3), 2, 2, 6))
    choice = case.input("choice", (1,), integers(case.taken, case.taken + 1), dtype="int32") > 0
    first, second, branch = _layer(case, "first"), _layer(case, "second"), paddle.static.nn.cond
    sides = {
        "layers": (lambda: F.relu(first(x)), lambda: F.sigmoid(second(x)) * 3),
        "two_results": (lambda: (first(x), x * 2), lambda: (x - 1, second(x))),
        "untouched": (lambda: x, lambda: second(x)),
        "nested": (
            lambda: branch(~choice, lambda: first(x), lambda: x * 3),
            lambda: branch(~choice, lambda: second(x), lambda: -x),
        ),
        "channels_last": (lambda: F.max_pool2d(x, 3, 1, 1, data_format="NHWC") - x, lambda: x * x),
    }
    results = branch(choice, *sides[case.form])
    return [first(each) + second(each) for each in (results if case.form == "two_results" else [results])]


def _scalar_counter(case: Setup) -> Any:
    start = [paddle.zeros([], case.index), case.input("x", (2, 3))]
    return paddle.static.nn.while_loop(lambda at, _: at < 5, lambda at, x: [at + 1, x.cos()], start)


def _broadcast_state(case: Setup) -> Any:
    """Scale a large tensor by a small one that changes in each round. One kernel may do both."""
    start = [paddle.zeros([1], "int64"), case.input("scale", case.small), case.input("x", (40, 3, 5))]

    def step(at: Any, scale: Any, x: Any) -> list[Any]:
        return [at + 1, scale * -0.5, x * (scale * -0.5) + 1]

    return paddle.static.nn.while_loop(lambda at, *_: at < 4, step, start)[2]


@op(
    "while_loop",
    axes={"form": ["counted", "given", "never", "two_states", "indexed", "branching"]},
    dtypes=FLOATS,
    dynamic=["n"],
    deep=True,
    saved_as="while",
    variants=[
        Variant("scalar_counter", call=_scalar_counter, over={"index": ["int64", "int32"]}),
        Variant("broadcast_state", call=_broadcast_state, over={"small": [(1,), (5,), (3, 1), (40, 1, 1)]}),
    ],
)
def while_loop(case: Setup) -> Any:
    layer, x = _layer(case, "layer"), case.input("x", (case.extent("n", 3), 4, 6))
    rounds: Any = 0 if case.form == "never" else 3
    if case.form == "given":
        rounds = case.input("rounds", (1,), lambda random, shape: random.randint(1, 5, shape), dtype="int64")

    def step(number: Any, state: Any, total: Any) -> list[Any]:
        if case.form == "indexed":
            state = state + paddle.gather(x, number, axis=1)
        new = F.softsign(layer(state))
        if case.form == "branching":
            new = paddle.static.nn.cond(number == 1, lambda: new * -2, lambda: new + 0.5)
        return [number + 1, new, total + state if case.form == "two_states" else total * 1.5]

    start = [paddle.zeros([1], "int64"), layer(x), x * 0.5]
    return paddle.static.nn.while_loop(lambda number, *_: number < rounds, step, start)
