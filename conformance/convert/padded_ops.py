"""How ops are converted that read a padded tensor, or take a size that varies.

Most use their ordinary converter, once the operands are lined up and the padding is given a value that does no harm.
`padded_moves.py` has the ops that need a formula of their own.
"""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from conformance.convert import kinds, padded_moves
from conformance.convert.counting import axes_of, axis_of, sizes_in
from conformance.convert.graph import Graph, fixed
from conformance.convert.padding import ACROSS, Labels, along, fitted, lined_up, mark, masked, taken, with_room
from conformance.convert.sizes import Axis, Size, larger
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.precision import is_float
from conformance.program.flow import SHAPE_READERS
from conformance.program.model import Node, Value

Convert = Callable[[Node], Sequence[Term]]

_FILLS = {
    **dict.fromkeys(("any", "cumsum", "mean", "sum"), 0.0),
    **dict.fromkeys(("all", "prod"), 1.0),
    **dict.fromkeys(("amax", "argmax", "log_softmax", "logsumexp", "max", "softmax"), -math.inf),
    **dict.fromkeys(("amin", "argmin", "min"), math.inf),
}
"""For ops along an axis, the element that changes nothing."""
_KEEP_THEIR_AXIS = ("argsort", "cumsum", "log_softmax", "softmax")
_SIZES_AT = {"arange": slice(0, 2), "empty": slice(0, 1), "full_with_tensor": slice(1, 2), "expand": slice(1, 2)}
_SIZES_AT |= {"reshape": slice(1, 2), "slice": slice(1, 3), "strided_slice": slice(1, 3), "split": slice(1, 2)}
_SIZES_AT |= {"set_value": slice(-3, -1), "set_value_with_tensor": slice(-3, -1)}


def converted(graph: Graph, node: Node, convert: Convert) -> Sequence[Term]:
    """Return the node's results. `convert` is the op's ordinary converter."""
    given = Node("", node.inputs[_SIZES_AT.get(node.kind, slice(0))], []).operands
    is_plain = not any(graph.about(value).padded for value in node.operands)
    if node.kind in _PER_IMAGE and node.inputs[-1] and graph.about(node.inputs[-1]).padded:
        raise Unsupported("its number of images depends on the data")
    if (is_plain and not any(graph.about(value).varies for value in given)) or node.blocks or node.kind in _AWARE:
        return convert(node)
    if node.kind in padded_moves.FORMULAS:
        return padded_moves.FORMULAS[node.kind](graph, node)
    rule = next((rule for names, rule in _RULES if node.kind in names), None)
    if rule is None:
        raise Unsupported(ACROSS)
    return rule(_Op(graph, node, convert))


@dataclasses.dataclass
class _Op:
    graph: Graph
    node: Node
    convert: Convert

    def run(self, inputs: Sequence[Any], axes: Sequence[Axis | None]) -> Sequence[Term]:
        """Convert the op with its first inputs replaced. Its results of that rank get `axes`."""
        node = dataclasses.replace(self.node, inputs=[*inputs, *self.node.inputs[len(inputs) :]])
        if any(self.graph.about(value).padded for value in node.operands):
            raise Unsupported(ACROSS)
        results = self.convert(node)
        for value in node.outputs[: len(results)]:
            if value.rank == len(axes) or len(results) == 1:
                own = self.graph.about(value).padded  # the converter may have padded others
                mark(self.graph, value, [axis or own.get(number) for number, axis in enumerate(axes)])
        return results

    def by_labels(self, labels: Sequence[Labels], result: Labels, **options: Any) -> Sequence[Term]:
        """Convert an op whose first inputs have these labels, or else the tensors in its first input."""
        is_list = isinstance(self.node.inputs[0], list)
        operands = list(zip(self.node.inputs[0] if is_list else self.node.inputs, labels, strict=False))
        values, axes = lined_up(self.graph, operands, **options)
        return self.run([values] if is_list else values, [axes.get(label) for label in result])


def _from_end(value: Value) -> range:
    return range(-value.rank, 0)


def _pointwise(op: _Op) -> Sequence[Term]:
    return op.by_labels([_from_end(op.node.inputs[0])], _from_end(op.node.inputs[0]))


def _broadcasting(op: _Op) -> Sequence[Term]:
    result = max(map(_from_end, op.node.operands), key=len)
    fills = dict.fromkeys(result, 1) if op.node.kind in ("divide", "floor_divide", "remainder") else {}
    return op.by_labels(list(map(_from_end, op.node.operands)), result, fills=fills, broadcasts=True)


def _selecting(op: _Op) -> Sequence[Term]:
    """These mark their own results. The last operand selects, also on the padded axes along which it is broadcast."""
    (*others, mask), axes = lined_up(
        op.graph, [(value, _from_end(value)) for value in op.node.operands], broadcasts=True
    )
    rank, selects = max(value.rank for value in (*others, mask)), op.graph.term(mask)
    for label, axis in axes.items():
        selects = masked(selects, rank + label, rank, axis, 0)
    whole = op.graph.holding(selects, mask.dtype, [-1] * rank if others else mask.shape)
    return op.convert(dataclasses.replace(op.node, inputs=[*others, whole]))


def _by_leading_axes(op: _Op) -> Sequence[Term]:
    x, kind = op.node.inputs[0], op.node.kind
    apart = op.node["begin_norm_axis"] % x.rank if kind == "layer_norm" else 1
    labels = [*range(apart), *[None] * (x.rank - apart)]
    return op.by_labels([labels], labels)


def _along_axes(op: _Op) -> Sequence[Term]:
    graph, node, x = op.graph, op.node, op.node.inputs[0]
    named = [name for name in ("axis", "axes") if name in node.attributes]
    rank, given = x.rank, fixed(node[named[0]] if named else node.inputs[-1], "axis")
    if node.kind == "unsqueeze":
        longer: list[int | None] = [*range(rank)]
        for axis in given:  # each counts in the result of those before it
            longer.insert(axis % (len(longer) + 1), None)
        return op.by_labels([range(rank)], longer)
    listed = {axis % rank for axis in given}
    is_flat = any(node.attributes.get(name) for name in ("flatten", "reduce_all", "asvector"))
    listed = set(range(rank)) if is_flat or not listed else listed
    if node.attributes.get("flatten") and any(graph.about(x).padded):
        raise Unsupported(ACROSS)  # the padding lies between the elements, so positions would be wrong
    fill = _FILLS.get(node.kind)
    if node.kind in ("topk", "argsort"):
        fill = -math.inf if node.attributes.get("largest", node.attributes.get("descending")) else math.inf
        if fill > 0 and node.attributes.get("stable") and is_float(x.dtype):  # NaN is sorted after infinity
            fill = math.nan
    elif node.kind == "p_norm":
        fill = 0 if node["porder"] >= 0 else math.inf
    labels = [None if axis in listed and fill is None else axis for axis in range(rank)]
    [values], axes = lined_up(graph, [(x, labels)], dict.fromkeys(listed, fill or 0))
    padded = {number: axes[number] for number in listed & axes.keys()}
    if node.kind == "topk":  # a branch that is not taken may have too few
        for number, axis in padded.items():
            room = larger(axis.room, sizes_in(graph, node.inputs[1], "k")[0])
            values = graph.holding(fitted(graph.term(values), number, rank, axis.room, room), x.dtype, values.shape)
    result = [
        axes.get(number) if number not in listed or node.kind in _KEEP_THEIR_AXIS else None for number in range(rank)
    ]
    if node.outputs[0].rank < rank:
        result = [axis for number, axis in enumerate(result) if number not in listed or node.kind == "squeeze"]
    if node.kind == "squeeze":
        result = [axis for number, axis in enumerate(result) if number not in listed or x.shape[number] > 1]
    if node.kind == "cumsum" and is_flat:
        result = [padded_moves.merged(axes_of(graph, x))]
    terms = list(op.run([values], result))
    for axis in padded.values() if node.kind == "mean" else ():
        terms[0] *= graph.cast(axis.room.extent, terms[0].dtype) / graph.cast(axis.count.extent, terms[0].dtype)
    return terms


def _transpose(op: _Op) -> Sequence[Term]:
    rank = op.node.inputs[0].rank
    return op.by_labels([range(rank)], [axis % rank for axis in op.node["perm"]])


def _stack(op: _Op) -> Sequence[Term]:
    values = op.node.inputs[0]
    result: list[int | None] = [*range(values[0].rank)]
    result.insert(op.node["axis"] % (len(result) + 1), None)
    return op.by_labels([range(values[0].rank)] * len(values), result)


def _broadcast_tensors(op: _Op) -> Sequence[Term]:
    labels = list(map(_from_end, op.node.inputs[0]))
    return op.by_labels(labels, max(labels, key=len), broadcasts=True)


def _matmul(op: _Op) -> Sequence[Term]:
    def labels_of(value: Value, last: list[str], is_transposed: bool) -> list[Any]:
        return ["sum"] if value.rank == 1 else [*range(-value.rank, -2), *(last[::-1] if is_transposed else last)]

    x, y = op.node.inputs
    left = labels_of(x, ["row", "sum"], op.node.attributes.get("transpose_x", False))
    right = labels_of(y, ["sum", "column"], op.node.attributes.get("transpose_y", False))
    result = [*range(-max(x.rank, y.rank), -2), *["row"] * (x.rank > 1), *["column"] * (y.rank > 1)]
    return op.by_labels([left, right], result, fills={"sum": 0}, broadcasts=True)


def _einsum(op: _Op) -> Sequence[Term]:
    operands, arrow, result = op.node["equation"].replace(" ", "").partition("->")
    if "." in operands or not arrow:
        raise Unsupported(ACROSS)
    fills = dict.fromkeys(set(operands) - set(result), 0)
    return op.by_labels(operands.split(","), result, fills=fills, broadcasts=True)


def _lookup(op: _Op) -> Sequence[Term]:
    """An index in the padding is set to 0, and a negative one counts from the last real element."""
    graph, node = op.graph, op.node
    x, index = node.inputs[1::-1] if node.kind == "embedding" else node.inputs[:2]
    if node.kind == "gather_nd" and index.shape[-1] < 0:
        raise Unsupported("the last extent of its index must be static")
    own: list[Any] = [f"x{number}" for number in range(x.rank)]
    given: list[Any] = [*range(index.rank)]
    axis = fixed(node.inputs[2], "axis")[0] if node.kind == "gather" else node.attributes.get("axis", 0)
    picked = (
        range(index.shape[-1]) if node.kind == "gather_nd" else [1 if node.kind == "index_sample" else axis % x.rank]
    )
    if node.kind in ("take_along_axis", "index_sample"):
        result = given = [number if number in picked else label for number, label in enumerate(own)]
    else:
        is_column = node.kind == "gather_nd" or (node.kind in ("gather", "index_select") and index.rank == 2)
        result = [*own[: picked[0]], *given[: index.rank - is_column], *own[picked[-1] + 1 :]]
    (table, indices), axes = lined_up(graph, [(x, own), (index, given)], dict.fromkeys(given, 0))
    if any(own[number] in axes for number in picked):
        counts = graph.ints([graph.term(axis_of(graph, x, number).count.extent) for number in picked])
        term = graph.cast(indices, "int64")
        term = term.where(term >= 0, term + (counts if index.rank else counts.reshape())).at_least(0)
        indices = graph.holding(term, "int64", indices.shape)
    return op.run([indices, table] if node.kind == "embedding" else [table, indices], list(map(axes.get, result)))


def _pad(op: _Op) -> Sequence[Term]:
    graph, x = op.graph, op.node.inputs[0]
    value = fixed(op.node.inputs[1], "value")[0] if op.node.inputs[1:] else op.node["pad_value"]
    values, axes = lined_up(graph, [(x, range(x.rank))], dict.fromkeys(range(x.rank), value))
    added = {number: sum(op.node["paddings"][2 * number : 2 * number + 2]) for number in axes}
    longer = {number: Axis(axis.count + added[number], axis.room + added[number]) for number, axis in axes.items()}
    return op.run(values, list(map(longer.get, range(x.rank))))


def _one_hot(op: _Op) -> Sequence[Term]:
    rank = op.node.inputs[0].rank
    return op.by_labels([range(rank)], [*range(rank), None])


def _roi_align(op: _Op) -> Sequence[Term]:
    return op.by_labels([[None] * 4, ["box", None]], ["box", None, None, None], fills={"box": 0})


def _grid_sample(op: _Op) -> Sequence[Term]:
    """The padding of an image becomes the zeros around it, and the grid is scaled to the padded image."""
    graph, node = op.graph, op.node
    x, grid = node.inputs
    sides, places = [f"side{number}" for number in range(x.rank - 2)], [*range(x.rank - 2)]
    operands: list[Any] = [(x, ["batch", "channel", *sides]), (grid, ["batch", *places, None])]
    (image, points), axes = lined_up(graph, operands, dict.fromkeys([*sides, *places, "batch"], 0))
    if not axes.keys().isdisjoint(sides):
        if node["padding_mode"] != "zeros":
            raise Unsupported(ACROSS)
        ends, every = int(node["align_corners"]), axes_of(graph, x)[:1:-1]
        counts = graph.ints([graph.term((axis.count - ends).extent) for axis in every]).to("float32")
        rooms = graph.ints([graph.term((axis.room - ends).extent) for axis in every]).at_least(1).to("float32")
        points = graph.holding((graph.wide(points) + 1) * (counts / rooms) - 1, grid.dtype, points.shape)
    return op.run([image, points], [axes.get(label) for label in ("batch", "channel", *places)])


def _rooms(graph: Graph, axes: Sequence[Axis]) -> Value:
    rooms = graph.ints([graph.term(axis.room.extent) for axis in axes] or [])
    return graph.holding(rooms, "int64", [len(axes)], varies=False)


def _filled(op: _Op) -> Sequence[Term]:
    axes = [with_room(op.graph, size) for size in sizes_in(op.graph, op.node.inputs[-1], "shape")]
    return op.run([*op.node.inputs[:-1], _rooms(op.graph, axes)], axes)


def _arange(op: _Op) -> Sequence[Term]:
    graph = op.graph
    start, end, step = sizes_in(graph, op.node.inputs, "bounds")
    if not step.constant or any("float" in each.dtype and each.constant is None for each in op.node.inputs):
        raise Unsupported("bounds that depend on the data must be integers, with a constant step")
    span = end - start if step.number > 0 else start - end
    axis = with_room(graph, (larger(span, Size(0)) + (abs(step.number) - 1)) // abs(step.number))
    mark(graph, op.node.outputs[0], [axis])
    return [along(graph, axis.room, 0, 1) * step.number + start.extent]


def _expand(op: _Op) -> Sequence[Term]:
    graph, (x, shape) = op.graph, op.node.inputs
    if op.node.kind == "expand_as":
        wanted = axes_of(graph, shape) if shape else [Axis(Size(each), Size(each)) for each in op.node["target_shape"]]
    else:
        wanted = [
            Axis(size, size) if size == -1 else with_room(graph, size) for size in sizes_in(graph, shape, "shape")
        ]
    term, added = graph.term(x), len(wanted) - x.rank
    for number, own in enumerate(axes_of(graph, x)):
        if wanted[added + number].count in (own.count, -1):
            wanted[added + number] = own
        elif own.count != 1 and (own.count.varies or wanted[added + number].count.varies):
            term = taken(term, number, graph.range(wanted[added + number].room.extent), own.count)
    mark(graph, op.node.outputs[0], wanted)
    return [term.then("Expand", _rooms(graph, wanted))]


_PER_IMAGE = ("distribute_fpn_proposals", "multiclass_nms3")
_AWARE = {*SHAPE_READERS, *kinds.ON_LISTS, *_PER_IMAGE}
"""The converters of these ops take padded operands themselves."""
_RULES: list[tuple[Any, Callable[[_Op], Sequence[Term]]]] = [
    ({*kinds.POINTWISE, "assign_out", "tril", "triu"}, _pointwise),
    (kinds.BROADCASTING, _broadcasting),
    ({"masked_select", "nonzero"}, _selecting),
    ({*kinds.SWITCHED, "layer_norm"} - {"temporal_shift"}, _by_leading_axes),
    ({"embedding", "gather", "gather_nd", "index_sample", "index_select", "take_along_axis"}, _lookup),
    ({*kinds.ALONG_AXES, "amax", "amin"}, _along_axes),
    ({"transpose"}, _transpose),
    ({"stack"}, _stack),
    ({"broadcast_tensors"}, _broadcast_tensors),
    ({"bmm", "matmul"}, _matmul),
    ({"einsum"}, _einsum),
    ({"pad"}, _pad),
    ({"one_hot"}, _one_hot),
    ({"roi_align"}, _roi_align),
    ({"grid_sample"}, _grid_sample),
    ({"empty", "full_with_tensor"}, _filled),
    ({"arange"}, _arange),
    ({"expand", "expand_as"}, _expand),
]
