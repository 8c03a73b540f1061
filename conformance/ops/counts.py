"""Cases of integers that depend on the data, in conditions, sizes and loops. A converter follows their bounds."""

import itertools
import operator
from typing import Any

from conformance.ops import F, Setup, Variant, integers, paddle, uniform

_COMPARISONS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
_LENGTH = 20


def _number(number: int) -> Any:
    return paddle.full([], number, "int64")


def _choice(condition: Any, one: Any, other: Any) -> Any:
    return paddle.static.nn.cond(condition, lambda: paddle.assign(one), lambda: paddle.assign(other))


def _count(case: Setup, name: str, number: int, most: int = 5) -> Any:
    """Return the number as the size of a selection from `most` elements."""
    mask = case.input(name, (most,), lambda random, shape: random.permutation(most) < number, dtype="bool")
    return paddle.shape(paddle.nonzero(mask))[0].astype("int64")


_FORMULAS = {
    "count": lambda a, b, k: a,
    "sum": lambda a, b, k: a + b,
    "difference": lambda a, b, k: a - b,
    "product": lambda a, b, k: a * b,
    "signed_product": lambda a, b, k: (a - 2) * (b - 2),
    "offset_product": lambda a, b, k: (a + 1) * (b + 2),
    "product_past_zero": lambda a, b, k: (a - 1) * b,
    "swapped_product": lambda a, b, k: a * (b - 1),
    "incremented": lambda a, b, k: paddle._C_ops.increment((a + b).reshape([1]), 2.0)[0],
    "scaled": lambda a, b, k: paddle.scale(a, -2, -3, bias_after_scale=False),
    "half": lambda a, b, k: (a + 1) // _number(2),
    "quotient": lambda a, b, k: (a + 3) // (b + 1),
    "minimum": lambda a, b, k: paddle.minimum(a + 1, b),
    "maximum": lambda a, b, k: paddle.maximum(a, b - 1),
    "reduced": lambda a, b, k: paddle.stack([a, b, _number(3)]).max() - paddle.stack([a, b]).min(),
    "chosen": lambda a, b, k: _choice(a > b, _number(1), a + 3),
    "chosen_larger": lambda a, b, k: _choice(a > b, a + 3, _number(1)),
    "free_half": lambda a, b, k: k // _number(2),
    "free_minimum": lambda a, b, k: paddle.minimum(k, _number(4)),
    "free_maximum": lambda a, b, k: paddle.maximum(a, k),
}
"""Of two counts, and of an integer of either sign whose bounds are not known."""


def _followed(case: Setup) -> list[Any]:
    a, b = (_count(case, name, number) for name, number in zip("ab", case.counts, strict=True))
    k = case.input("k", (_LENGTH,), integers(0, 1), dtype="int64").sum() + (case.counts[0] - 2 * case.counts[1] + 1)
    number, x = _FORMULAS[case.formula](a, b, k), case.input("x", (_LENGTH,), integers(-99, 0))
    conditions = [compare(number, limit) for compare in _COMPARISONS.values() for limit in (0, 1, 3, 5)]
    answers = paddle.stack([_choice(each, x[0], x[1]) for each in conditions])
    outputs = [
        paddle.stack([a, b, k]),
        answers,
        x[:number],
        paddle.strided_slice(x, [0], [number], [-_LENGTH - 1], [-2]),
    ]
    return outputs if case.formula.startswith("free") else [*outputs, paddle.arange(-1, paddle.maximum(number, a * 0))]


def _in_a_loop(case: Setup) -> Any:
    """No size can be measured inside a loop, so there each needs the bound that follows from its formula."""
    a, b = (_count(case, name, number) for name, number in zip("ab", case.counts, strict=True))

    def body(number: Any, total: Any) -> list[Any]:
        return [number + 1, total * 2 + paddle.arange(_FORMULAS[case.formula](a, b, None)).sum()]

    start = [paddle.zeros([1], "int64"), case.input("x", (2,), integers(1, 9), dtype="int64")]
    return paddle.static.nn.while_loop(lambda number, _: number < 2, body, start)[1]


_BOUNDED = ["product", "offset_product", "incremented", "quotient", "reduced", "chosen", "chosen_larger"]


def _flagged(case: Setup) -> Any:
    """Branch on flags that are partly known beforehand, as those of `break` and `return` are."""
    count, x = _count(case, "a", case.count), case.input("x", (2,))
    yes, no, some = paddle.full([], True, "bool"), paddle.full([], False, "bool"), count > 2
    flags = [
        _choice(some, *pair) for pair in ((yes, no), (no, yes), (yes, count > 0), (no, count > 0), (count > 3, no))
    ]
    flags += [
        join(some, known) for join in (paddle.logical_and, paddle.logical_or) for known in (count >= 0, count < 0)
    ]
    flags += [
        join(one, other)
        for join in (paddle.logical_and, paddle.logical_or)
        for one, other in itertools.product((count >= 0, count < 0, count > 2), (count <= 5, count > 5))
    ]
    return paddle.stack([_choice(each, x[0], x[1]) for flag in flags for each in (flag, paddle.logical_not(flag))])


def _negative_integers(case: Setup) -> list[Any]:
    x = case.input("x", (_LENGTH,), integers(-99, 0), dtype="int32")
    picked = x[case.input("mask", (_LENGTH,), dtype="bool")]
    return [
        picked.max(),
        (-picked).min(),
        picked.argmax(),
        picked.topk(1)[0],
        paddle.gather(picked, _number(-1).reshape([1])),
    ]


def _broadcast(case: Setup) -> Any:
    """Each operand has room for just one more element than it holds."""
    x, y = (paddle.arange(_count(case, name, count, count + 1)) for name, count in zip("ab", case.counts, strict=True))
    return x * 10 - y - 1


def _narrowed(case: Setup) -> list[Any]:
    """Each side of a branch on a length may take its own condition for granted, and no more."""
    count = _count(case, "a", case.count)
    x = case.input("x", (_LENGTH,))[:count]
    conditions = [compare(count, 3) for compare in _COMPARISONS.values()]
    return [paddle.static.nn.cond(each, lambda: x * 2, lambda: x * -4) for each in conditions]


def _regrouped(case: Setup) -> Any:
    """Reshape so that the static extents after the padded one change from 6 to another number."""
    return case.input("x", (2, 5, 6))[:, : _count(case, "a", 4)].reshape([-1, case.row])


_PAIRS = [(0, 2), (1, 1), (5, 2), (2, 5), (0, 0)]
OF_SELECTIONS = [
    Variant("broadcast", call=_broadcast, over={"counts": [(1, 4), (4, 1), (3, 3)]}),
    Variant("counts", call=_followed, over={"formula": list(_FORMULAS), "counts": _PAIRS}),
    Variant("counts_in_loop", call=_in_a_loop, over={"formula": _BOUNDED, "counts": [(5, 0), (5, 5)]}),
    Variant("flags", call=_flagged, over={"count": [0, 2, 3, 5]}),
    Variant("narrowed", call=_narrowed, over={"count": [1, 3, 5]}),
    Variant("regrouped", call=_regrouped, over={"row": [2, 4, 8, 12]}),
    Variant("negative_integers", call=_negative_integers),
]


def _any_length(x: Any) -> Any:
    return paddle.slice(x, [0], [0], [paddle.assign(paddle.full([1], 99, "int64"))])


def _counted_loop(case: Setup) -> Any:
    x, (first, comparison, limit, step) = case.input("x", (2, 3)), case.rounds

    def body(number: Any, rows: Any) -> list[Any]:
        row = rows[-1:] * _choice(number >= 0, x[0], _choice(number < -1, x[1], x[1].sin()))
        return [number + step, paddle.concat([rows, row + number.astype(x.dtype)])]

    start = [paddle.full([1], first, "int64"), _any_length(x)]
    last, rows = paddle.static.nn.while_loop(lambda number, _: _COMPARISONS[comparison](number, limit), body, start)
    return [rows, case.input("y", (_LENGTH,))[: last[0]]]


_ROUNDS = [(0, "lt", 7, 2), (0, "le", 4, 1), (-3, "le", 6, 3), (8, "gt", 0, -3), (4, "ge", 1, -1), (2, "lt", 2, 1)]
_ROUNDS += [(0, "lt", 6, 2), (0, "lt", 5, 3), (2, "gt", -4, -1), (-1, "ge", -5, -2)]
COUNTED_LOOPS = Variant("counted", call=_counted_loop, over={"rounds": _ROUNDS})


def _chosen_rows(case: Setup) -> Any:
    """Choose, in each round, between two tensors whose lengths depend on the data."""

    def body(number: Any, rows: Any) -> list[Any]:
        return [number + 1, paddle.concat([rows, _choice(number >= 1, rows[-1:] * -0.75, rows[-1:].sin())])]

    start = [paddle.zeros([1], "int64"), _any_length(case.input("x", (2, 3)))]
    return paddle.static.nn.while_loop(lambda number, _: number < 3, body, start)[1]


CHOSEN_ROWS = Variant("chosen_rows", call=_chosen_rows)


def _by_extent(case: Setup) -> Any:
    """Branch on an extent. One of 1 is its own smallest, so only the largest shape shows that it varies."""
    x = case.input("x", (case.extent("n", case.size), 2))
    extent, first = paddle.shape(x)[0], x[0]
    conditions = [compare(extent, limit) for compare in _COMPARISONS.values() for limit in (1, 2, 4)]
    return paddle.stack([_choice(each, first[0], first[1]) for each in conditions])


BY_EXTENT = Variant("by_extent", call=_by_extent, values={"dynamic": "n"}, over={"size": [1, 3]})


def _on_a_crop(case: Setup) -> Any:
    """Work on an image, or make one, whose size depends on the data, as the mask head of an R-CNN does."""
    x, rows, columns = case.input("x", (2, 2, 5, 5)), _count(case, "rows", 3), _count(case, "columns", 4)
    crop = x[:, :, :rows, :columns]
    if case.crop == "resized":
        return [F.interpolate(x, [rows + 4, columns], mode=mode) for mode in ("nearest", "bilinear")]
    if case.crop == "sampled":
        grid = case.input("grid", (2, 3, 4, 2), uniform(-1.4, 1.4), coordinate=5)
        return [F.grid_sample(crop, grid, align_corners=corners) for corners in (True, False)]
    if case.crop == "einsum":
        return paddle.einsum("ncij,ndkj->cdik", crop, crop.sin())
    return paddle.static.nn.cond(rows > columns, lambda: crop.sum(3), lambda: crop.max(2))


_CONDITIONS = {
    "and": lambda number, is_done: paddle.logical_and(number < 4, paddle.logical_not(is_done)),
    "and_swapped": lambda number, is_done: paddle.logical_and(paddle.logical_not(is_done), number < 4),
    "nor": lambda number, is_done: paddle.logical_not(paddle.logical_or(number >= 4, is_done)),
    "nor_swapped": lambda number, is_done: ~(is_done | (number >= 4)),
    "cast": lambda number, is_done: (number < 4).astype("int32").astype("bool") & ~is_done,
}


def _left_early(case: Setup) -> Any:
    """Leave a loop by a flag, as `to_static` writes a `break`."""
    x, stop = case.input("x", (1, 3)), _count(case, "stop", case.stop)

    def body(number: Any, is_done: Any, rows: Any) -> list[Any]:
        longer = paddle.concat([rows, rows[-1:].cos()])
        return [number + 1, _choice(number >= stop, paddle.full([1], True, "bool"), is_done), longer]

    def goes_on(number: Any, is_done: Any, rows: Any) -> Any:
        return _CONDITIONS[case.condition](number, is_done)

    start = [paddle.zeros([1], "int64"), paddle.full([1], False, "bool"), _any_length(x)]
    return paddle.static.nn.while_loop(goes_on, body, start)[2]


CROPS = Variant("cropped", call=_on_a_crop, over={"crop": ["resized", "sampled", "einsum", "branched"]})
EARLY_EXITS = Variant("left_early", call=_left_early, over={"stop": [0, 2, 5], "condition": list(_CONDITIONS)})
