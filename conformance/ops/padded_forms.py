"""Forms of ops on an axis whose length depends on the data, which their own records lack."""

from typing import Any

from conformance.ops import F, Setup, Variant, paddle, uniform

_FORMS = {
    "vector_times_rows": lambda x, rows, n: paddle.matmul(rows[:, 0], rows),
    "rows_times_vector": lambda x, rows, n: paddle.matmul(rows, x[0]),
    "turned_times_vector": lambda x, rows, n: paddle.matmul(rows, rows[:, 1], transpose_x=True),
    "vector_times_vector": lambda x, rows, n: paddle.matmul(rows[:, 0], rows[:, 1]),
    "vector_times_batch": lambda x, rows, n: paddle.matmul(rows[:, 0], paddle.stack([rows, rows.sin()])),
    "expanded": lambda x, rows, n: rows.expand([2, -1, -1]),
    "expanded_to_count": lambda x, rows, n: x[:1].expand([2, n, 4]),
    "expanded_from_one": lambda x, rows, n: x[: n - 2].expand([2, n, 4]),
    "expanded_to_number": lambda x, rows, n: x[: n - 2].expand([5, 4]),
    "steps": lambda x, rows, n: [x[0, 0] + paddle.arange(1, 3 * n, 2).astype(x.dtype), paddle.arange(n, -4, -3)],
    "no_steps": lambda x, rows, n: paddle.arange(n, 3),
    "filled": lambda x, rows, n: paddle.full([n, 2], x[0, 0], x.dtype),
    "empty": lambda x, rows, n: paddle.shape(paddle.empty([2, n], x.dtype)),
    "assigned_across": lambda x, rows, n: paddle.static.setitem(rows * 1, (slice(None), slice(1, 4, 2)), x[0, :2]),
    "assigned_past_count": lambda x, rows, n: paddle.static.setitem(x * 1, slice(n, None), x[0].sin()),
    "against_two": lambda x, rows, n: x[: n - 1] * x[:2].sin() + x[: n - 2],
    "all": lambda x, rows, n: paddle.stack([(rows > 0).all(0), (rows > 1.5).all(0)]),
    "any": lambda x, rows, n: paddle.stack([(rows < 0).any(0), (rows > 1.5).any(0)]),
    "least": lambda x, rows, n: [rows.amin(0), (-rows).amax(0), rows.prod(0), rows.mean(0)],
    "sorted": lambda x, rows, n: [rows.argsort(0, stable=True), rows.argsort(0, descending=True, stable=True)],
    "squeezed": lambda x, rows, n: rows.reshape([-1, 2, 1, 2]).squeeze([1, 2]),
    "assigned": lambda x, rows, n: paddle.static.setitem(x * 1, slice(0, n), rows.sin()),
    "assigned_one_row": lambda x, rows, n: paddle.static.setitem(x * 1, slice(1, n + 1), x[: n - 2].sin()),
    "assigned_column": lambda x, rows, n: paddle.static.setitem(x * 1, (slice(0, n), 2), rows[:, 0].sin()),
    "assigned_block": lambda x, rows, n: paddle.static.setitem(x * 1, (slice(0, n), slice(0, n)), rows[:, :n].sin()),
    "assigned_number": lambda x, rows, n: paddle.static.setitem(x * 1, slice(n, None), -1.0),
    "identity": lambda x, rows, n: paddle.eye(n, n + 1, x.dtype),
    "spaced": lambda x, rows, n: paddle.linspace(x[0, 0], x[0, 1], n.astype("int32"), x.dtype),
    "length_mask": lambda x, rows, n: F.sequence_mask(paddle.stack([n - 1, n - 2]), n.astype("int32")),
    "softmax": lambda x, rows, n: [F.softmax(rows, 0), F.log_softmax(rows, 0)],
}
"""Each is given six rows of positive numbers, the first three of them as a padded tensor, and that three."""


def _call(case: Setup) -> Any:
    mask = case.input("mask", (6,), lambda random, shape: random.permutation(6) < 3, dtype="bool")
    x, count = case.input("x", (6, 4), uniform(0.5, 2)), paddle.shape(paddle.nonzero(mask))[0]
    results = _FORMS[case.form](x, x[:count], count)
    return [*results, x[0]] if isinstance(results, list) else [results, x[0]]


PADDED_FORMS = Variant("forms", call=_call, over={"form": list(_FORMS)})
