"""Records of loops whose tensors grow, of lists of tensors, and of a decoder."""

from typing import Any

from conformance.ops import FLOATS, F, Setup, Variant, normal, op, paddle
from conformance.ops.counts import CHOSEN_ROWS, COUNTED_LOOPS, EARLY_EXITS

_ROUNDS = 4


def _counter() -> Any:
    return paddle.zeros([1], "int64")


def _any_length(x: Any, axis: int) -> Any:
    """Return `x` with an extent that the saved program leaves open, as `to_static` does for a tensor that grows."""
    return paddle.slice(x, [axis], [0], [paddle.assign(paddle.full([1], 99, "int64"))])


def _nested(case: Setup) -> Any:
    """Grow a tensor in a loop whose rounds each have a loop of their own."""

    def step(number: Any, rows: Any) -> list[Any]:
        inner = [_counter(), rows.sum(0, keepdim=True)]
        _, row = paddle.static.nn.while_loop(lambda at, _: at <= number, lambda at, x: [at + 1, x.cos()], inner)
        return [number + 1, paddle.concat([rows, row])]

    start = [_counter(), _any_length(case.input("x", (2, 3)), 0)]
    return paddle.static.nn.while_loop(lambda number, _: number < _ROUNDS, step, start)[1]


@op(
    "growing_loop",
    axes={"form": ["cache", "front", "window", "pairs", "mean", "attention", "temporary"], "axis": [1, 2]},
    dtypes=FLOATS,
    dynamic=["n"],
    deep=True,
    saved_as="while",
    variants=[COUNTED_LOOPS, EARLY_EXITS, CHOSEN_ROWS, Variant("nested", call=_nested)],
)
def growing_loop(case: Setup) -> Any:
    x, axis = case.input("x", (case.extent("n", 2), 2, 3)), case.axis

    def step(number: Any, cache: Any, last: Any) -> list[Any]:
        summary = cache.mean(axis, keepdim=True) if case.form == "mean" else cache.sum(axis, keepdim=True)
        if case.form == "attention":
            summary = (F.softmax(cache, axis) * cache).sum(axis, keepdim=True) + cache.max(axis, keepdim=True)
        new = paddle.sin(2 * summary)
        parts = {"front": [new, cache], "pairs": [cache, new, -new]}.get(case.form, [cache, new])
        cache = paddle.concat(parts, axis)
        cache = paddle.slice(cache, [axis], [-4], [2**31 - 1]) if case.form == "window" else cache
        return [number + 1, cache, new if case.form == "temporary" else last + new]

    start = [_counter(), _any_length(x, axis), x.sum(axis, keepdim=True)]
    return paddle.static.nn.while_loop(lambda number, *_: number < _ROUNDS, step, start)[1:]


def _rewritten(case: Setup) -> Any:
    """Fill an empty list in a loop, and then replace its second item."""
    x, lists, write = case.input("x", (2, 3)), paddle.tensor, paddle._C_ops.array_write_

    def step(at: Any, held: Any) -> list[Any]:
        return [at + 1, write(held, x * at.astype(x.dtype), at)]

    _, held = paddle.static.nn.while_loop(
        lambda at, _: at < case.rounds, step, [_counter(), lists.create_array(x.dtype)]
    )
    return lists.manipulation.tensor_array_to_tensor(write(held, x.sin(), _counter() + 1), 0, use_stack=True)[0]


def _appended(case: Setup) -> Any:
    """Append to a list that starts empty. Its length is known only from what it holds."""
    x, lists = case.input("x", (2, 3)), paddle.tensor

    def step(at: Any, held: Any) -> list[Any]:
        return [at + 1, paddle._C_ops.array_write_(held, x * (at + 1).astype(x.dtype), lists.array_length(held))]

    _, held = paddle.static.nn.while_loop(lambda at, _: at < 18, step, [_counter(), lists.create_array(x.dtype)])
    axis = 0 if case.along == "first" else 2 if case.stacks else -1  # Paddle crashes in a stack along -1
    return lists.manipulation.tensor_array_to_tensor(held, axis, use_stack=case.stacks)[0]


def _unequal_items(case: Setup) -> list[Any]:
    """Read each item of a list whose tensors differ in shape, so that they cannot be stacked."""
    x, lists = case.input("x", (4, 3)), paddle.tensor

    def step(at: Any, held: Any) -> list[Any]:
        return [at + 1, paddle._C_ops.array_write_(held, paddle.slice(x, [0], at, [4]).sin(), at)]

    _, held = paddle.static.nn.while_loop(lambda at, _: at < 3, step, [_counter(), lists.create_array(x.dtype)])
    first, second, third = (lists.array_read(held, _counter() + at) for at in range(3))
    return [first, (second * 2).exp(), third - x[0]]


def _over_the_batch(case: Setup) -> Any:
    """Keep some rows of each sample in a list, as an R-CNN does. The batch is fixed, but is not saved as such."""
    x, lists = _any_length(case.input("x", (2, 5, 3)), 0), paddle.tensor
    mask = case.input("mask", (5,), lambda random, shape: random.permutation(5) < 3, dtype="bool")

    def step(at: Any, held: Any) -> list[Any]:
        return [at + 1, paddle._C_ops.array_write_(held, paddle.gather(x, at).squeeze(0)[mask], at)]

    start = [_counter(), lists.create_array(x.dtype)]
    _, held = paddle.static.nn.while_loop(lambda at, _: at < paddle.shape(x)[0], step, start)
    return lists.manipulation.tensor_array_to_tensor(held, 0)[0]


@op(
    "tensor_list",
    axes={"form": ["stack", "concat", "read", "unrolled"], "axis": [0, 1]},
    dtypes=FLOATS,
    dynamic=["n"],
    deep=True,
    saved_as="array_write",
    variants=[
        Variant("rewritten", call=_rewritten, over={"rounds": [3, 18]}),
        Variant("appended", call=_appended, over={"along": ["last", "first"], "stacks": [True, False]}),
        Variant("unequal_items", call=_unequal_items),
        Variant("over_the_batch", call=_over_the_batch),
    ],
)
def tensor_list(case: Setup) -> Any:
    x, lists = case.input("x", (case.extent("n", 2), 3)), paddle.tensor
    rounds = 3 if case.form == "unrolled" else 18
    write = paddle._C_ops.array_write_  # unlike `array_write`, it returns a new value, so saving does not prune it
    held = write(lists.create_array(x.dtype), x * 2, _counter())

    def step(number: Any, held: Any) -> list[Any]:
        new = lists.array_read(held, number) * -0.5 + x
        return [number + 1, write(held, new, lists.array_length(held))]

    _, held = paddle.static.nn.while_loop(lambda number, _: number < rounds, step, [_counter(), held])
    if case.form == "read":
        return lists.array_read(held, _counter() + 2) * lists.array_length(held).astype(x.dtype)
    return lists.manipulation.tensor_array_to_tensor(held, case.axis, use_stack=case.form != "concat")[0]


@op("decoder", axes={"stops": [False, True]}, dtypes=["fp32", "fp16"], dynamic=["n"], deep=True, saved_as="while")
def decoder(case: Setup) -> Any:
    """Greedy decoding with one head of attention over a cache."""
    x = case.input("x", (case.extent("n", 2), 2, 6))
    table, scorer = case.weight("table", (9, 6)), case.weight("scorer", (6, 9), normal(1.0))

    def step(number: Any, tokens: Any, cache: Any, total: Any) -> list[Any]:
        query = F.embedding(tokens[:, -1:], table)
        cache = paddle.concat([cache, paddle.sin(query + number.astype(x.dtype))], 1)
        state = paddle.matmul(F.softmax(paddle.matmul(query, cache, transpose_y=True) / 3), cache)
        token = paddle.matmul(paddle.sin(3 * state), scorer).argmax(-1)
        return [number + 1, paddle.concat([tokens, token], 1), cache, total + state]

    def goes_on(number: Any, tokens: Any, *_: Any) -> Any:
        return paddle.logical_and(number < 6, (tokens[:, -1] > 1).any()) if case.stops else number < 6

    first = paddle.full_like(x[:, 0, :1], 5, "int64")
    start = [_counter(), _any_length(first, 1), _any_length(x, 1), x[:, :1] * 0.5]
    return paddle.static.nn.while_loop(goes_on, step, start)[1:]
