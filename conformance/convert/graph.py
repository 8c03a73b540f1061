"""Builds the ONNX graph that converters write into."""

import contextlib
import functools
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import onnx
from onnx import helper

from conformance.convert.sizes import Facts, Size
from conformance.convert.term import Term
from conformance.errors import Unsupported
from conformance.onnx_tools import padded, subgraphs
from conformance.onnx_tools.tensors import dtype_of, onnx_type, to_tensor
from conformance.precision import PRECISIONS, Array, Precision, is_float
from conformance.program.model import Value

OPSET = 22  # the first opset in which Conv accepts bf16
PLUGIN_DOMAIN = "trt.plugins"

Operand = Value | Term | Array | Sequence[int] | int | None
"""A value of the Paddle program, a tensor of the ONNX graph, or a constant. Python integers become int64."""

Extent = Any
"""The size of one axis: an integer if it is static, and otherwise a `Term` that holds one int64."""

_LONGEST_CONSTANT_RANGE = 2**20
"""A longer run of consecutive integers is computed by the engine, so that it does not fill the plan."""


class Assumption(NamedTuple):
    """Says that a dynamic extent is 1 at all of the engine's shapes, or at none of them."""

    tensor: str
    axis: int
    is_one: bool
    otherwise: str
    """The reason for refusing the program if that is false."""


class Graph:
    """An ONNX graph under construction, for an engine of the given precision."""

    def __init__(self, precision: Precision, is_model: bool = False, without_python: bool = False) -> None:
        self.precision = precision
        self.is_half = precision.storage != "float32"
        """Whether the engine is in half precision. Unlike `precision`, it stays so for an op that is kept in fp32."""
        self.multiplies_in_tf32 = False
        """Whether TensorRT takes the factors of an fp32 product as TF32, whatever the builder's flags."""
        self.is_model = is_model
        self.without_python = without_python
        """Whether the engine is for deployment, so that it should use no plugin that exists only in Python."""
        self.terms: dict[Value, Term] = {}
        """The ONNX tensor of each program value that has been converted."""
        self.measures: dict[Value, Term] = {}
        """The values computed from shapes alone. Floats stay in fp32, since fp16 skips integers above 2,048."""
        self.unrounded: dict[Value, Term] = {}
        """The results of the ops that are kept in fp32, before they are rounded for the other ops."""
        self.quantized: dict[Value, Term] = {}
        """The 8-bit tensor behind each result of a quantize op, which Paddle holds as floats."""
        self.constant_codes: set[Value] = set()
        """Those of them that are quantized weights."""
        self.counts: dict[Value, Term] = {}
        """A converter that pads the rows of a result puts the number of real ones here."""
        self.facts: dict[Value, Facts] = {}
        self.assumptions: list[Assumption] = []
        self.max_length: int | None = None
        """The user's bound on a size, or on a loop's rounds, where the program has none."""
        self.evaluate: Callable[[onnx.ModelProto], list[Array]] | None = None
        """Returns a model's first output for each of the inputs at which the engine will be checked."""
        self.round_counts: set[Value] = set()
        """The shapes from which a loop gets its number of rounds."""
        self.exceeded: list[tuple[Term, Size]] = []
        """For each bound that is only assumed, whether the data goes past it, and the bound."""
        self.clamping: str | None = None
        """The op that is being converted, if a constant of it may be clamped to the dtype's range."""
        self.caveats: list[str] = []
        """What the user should know about the engine, even if it passes."""
        self.depth = 0
        """The number of loops and branches around the nodes that are being written."""
        self.op_names: Mapping[str, str] = {}
        """For each value of a model's outermost block, by its name, the op that computes it."""
        self.origin = ""
        """The ops that the nodes which are being written come from."""
        self.inputs: Sequence[Value] = ()
        self.refusals = Counter[str]()
        """The ops that could not be converted, each with the reason."""
        self.declined = Counter[str]()
        """The same for the places that match a pattern, and that its plugin does not take."""
        self._nodes: list[onnx.NodeProto] = []
        self._constants: list[onnx.TensorProto] = []
        self._plugin_outputs: list[onnx.ValueInfoProto] = []
        self._functions: list[onnx.FunctionProto] = []
        self._name_counter = itertools.count()

    def dtype(self, value: Value) -> str:
        """Return the dtype that `value` has in the engine."""
        return self.precision.storage if is_float(value.dtype) else value.dtype

    def about(self, value: Value) -> Facts:
        if value not in self.facts:
            facts = self.facts[value] = Facts()
            if value.constant is not None and value.constant.size == 1:
                facts.is_unset = value.rank < value.saved_rank
                if value.dtype == "bool":
                    (facts.if_false if value.constant.item() else facts.if_true).append(Size(0))
        return self.facts[value]

    def holding(self, term: Term, dtype: str, shape: Sequence[int], varies: bool = True) -> Value:
        """Return a new value of the program for a tensor of the graph."""
        value = Value(term.name, dtype, tuple(shape))
        self.terms[value], self.facts[value] = term, Facts(varies)
        return value

    @property
    def can_measure(self) -> bool:
        return self.evaluate is not None and not self.depth

    def measured(self, integers: Term, shape: Sequence[int] = ()) -> Array:
        """Return what the integers are at each of the inputs that will be checked. It runs the graph so far."""
        if self.evaluate is None or self.depth:
            raise Unsupported("the largest of one of its sizes must be known beforehand")
        if self.refusals:  # the graph cannot run, and will not be used
            return np.ones((1, *shape), np.int64)
        output = self.holding(integers.to("int64"), "int64", shape)
        return np.array(self.evaluate(self.model(self.inputs, [output], checks_bounds=False)))

    def largest_of(self, extent: Extent) -> int:
        return extent if isinstance(extent, int) else int(self.measured(extent).max())

    def term(self, operand: Operand) -> Term:
        """Return `operand` as a tensor of the graph. A constant is added as an initializer."""
        if isinstance(operand, Term):
            return operand
        if isinstance(operand, Value):
            if operand not in self.terms:
                if operand.constant is None:
                    raise Unsupported(f"its operand {operand.name} is an auxiliary output that is not converted")
                if (clamped := self._clamped(operand.constant, self.dtype(operand))) is not operand.constant:
                    return self.constant(clamped, self.dtype(operand))
                self.terms[operand] = self.term(narrowed(operand.constant, self.dtype(operand), repr(operand.name)))
            return self.terms[operand]
        array = operand if isinstance(operand, np.ndarray) else np.asarray(operand, np.int64)
        initializer = to_tensor(array, self._unique_name("constant"))
        self._constants.append(initializer)
        return Term(self, initializer.name, array.dtype.name)

    def wide(self, value: Value) -> Term:
        """Return `value` in fp32 if it is a float, so that a formula is not rounded to half precision at each step."""
        if value in self.measures:
            return self.measures[value]
        if not is_float(value.dtype):
            return self.term(value)
        if value.constant is not None:
            return self.constant(value.constant, "float32")
        return self.cast(value, "float32")

    @contextlib.contextmanager
    def in_fp32(self, operands: Sequence[Value]) -> Iterator[None]:
        """Convert one node with these operands as if the engine were in fp32."""
        saved_precision = self.precision
        saved_terms = {value: self.terms.get(value) for value in operands if value.dtype}
        self.terms.update({value: self.unrounded.get(value) or self.wide(value) for value in saved_terms})
        self.precision = PRECISIONS["fp32"]
        try:
            yield
        finally:
            self.precision = saved_precision
            for value, term in saved_terms.items():
                del self.terms[value]
                self.terms.update({value: term} if term else {})

    def constant(self, numbers: Any, dtype: str) -> Term:
        """Add `numbers` as a constant of `dtype`. Raise `Unsupported` if one of them overflows a float dtype."""
        return self.term(narrowed(self._clamped(np.asarray(numbers), dtype), dtype, "a constant"))

    def _clamped(self, array: Array, dtype: str) -> Array:
        if not self.clamping or dtype != self.precision.storage or array.dtype == bool:
            return array
        largest = self.precision.largest
        if not (is_past := np.isfinite(array) & (np.abs(array) > largest)).any():
            return array
        self.caveats.append(
            f"a constant of {self.clamping} holds {float(array[is_past][0]):g}, which is clamped to the range of "
            f"{self.precision.name}. That is right for a mask or a bound, and the check shows it for these inputs"
        )
        return np.where(is_past, np.sign(array) * largest, array)

    def op(self, kind: str, *inputs: Operand, **attributes: Any) -> Term:
        """Add an ONNX node with one output, and return that output. `None` omits an optional input."""
        return self.multi(kind, 1, *inputs, **attributes)[0]

    def multi(self, kind: str, count: int, *inputs: Operand, **attributes: Any) -> list[Term]:
        """Add an ONNX node with `count` outputs, and return them."""
        operands = [Term(self, "", "") if operand is None else self.term(operand) for operand in inputs]
        name = self._unique_name(kind)
        outputs = []
        for index in range(count):
            dtype = dtype_of(attributes["to"]) if kind == "Cast" else _output_dtype(kind, index, operands)
            outputs.append(Term(self, f"{name}:{index}", dtype))
        input_names = [operand.name for operand in operands]
        output_names = [output.name for output in outputs]
        self._nodes.append(helper.make_node(kind, input_names, output_names, name, **attributes))
        if self.origin:
            self._nodes[-1].metadata_props.add(key=subgraphs.ORIGIN, value=self.origin)
        return outputs

    def cast(self, operand: Operand, dtype: str) -> Term:
        """Return `operand` in `dtype`. A Cast node is added only if its dtype differs."""
        term = self.term(operand)
        return term if term.dtype == dtype else self.op("Cast", term, to=onnx_type(dtype))

    def extent(self, value: Value, axis: int) -> Extent:
        """Return the size of one axis of `value`. A dynamic size is read from the shape at run time."""
        if value.shape[axis] >= 0:
            return value.shape[axis]
        return self.op("Shape", value).then("Gather", axis % value.rank)

    def extents(self, value: Value) -> list[Extent]:
        """Return the size of every axis of `value`."""
        return [self.extent(value, axis) for axis in range(value.rank)]

    def ints(self, given: Any) -> Term:
        """Return an int64 vector, made from one value or from a list of integers, terms and values."""
        numbers = known(given)
        if numbers is not None:
            return self.term(numbers)
        if not isinstance(given, list):
            if isinstance(given, Value) and self.about(given).varies:
                raise Unsupported("it takes a size or a position from the data")
            return self.cast(given, "int64").then("Reshape", [-1])
        parts = [self.ints([item] if isinstance(item, int) else item) for item in given]
        return self.op("Concat", *parts, axis=0)

    def range(self, count: Extent) -> Term:
        """Return the int64 vector 0, 1, ..., `count` - 1."""
        if isinstance(count, int) and count <= _LONGEST_CONSTANT_RANGE:
            return self.term(np.arange(count))
        return self.op("Range", 0, count, 1)

    def subgraph(
        self, dtypes: Sequence[str], write: Callable[..., Sequence[Term]], scalars: int = 0
    ) -> onnx.GraphProto:
        """Return the body of an `If` or a `Loop`. `write` takes an argument of each dtype, and returns the results.

        The first `scalars` arguments are declared to have no axes.
        """
        outer, self._nodes = self._nodes, []
        self.depth += 1
        try:
            arguments = [Term(self, self._unique_name("argument"), dtype) for dtype in dtypes]
            results = [result.then("Identity") for result in write(*arguments)]
            nodes = subgraphs.live_nodes(self._nodes, {result.name for result in results})
        finally:
            self._nodes = outer
            self.depth -= 1
        inputs = [
            helper.make_tensor_value_info(term.name, onnx_type(term.dtype), [] if index < scalars else None)
            for index, term in enumerate(arguments)
        ]
        outputs = [helper.make_tensor_value_info(term.name, onnx_type(term.dtype), None) for term in results]
        return helper.make_graph(nodes, self._unique_name("body"), inputs, outputs)

    def loop(self, condition: Term, start: Sequence[Term], step: Callable[..., Sequence[Term]]) -> list[Term]:
        """Add a loop, and return its last values. `step` takes the values, and returns a condition and new values."""
        dtypes = [term.dtype for term in start]
        body = self.subgraph(["int64", "bool", *dtypes], lambda _number, _condition, *values: step(*values), scalars=2)
        results = self.multi("Loop", len(start), None, condition, *start, body=body)
        return [Term(self, result.name, dtype) for result, dtype in zip(results, dtypes, strict=True)]

    def plugin(
        self,
        name: str,
        inputs: Sequence[Operand],
        outputs: Sequence[Value],
        fields: dict[str, Any],
        lowered: Callable[..., Term | Sequence[Term]] | None = None,
        version: str = "1",
        namespace: str = "",
    ) -> list[Term]:
        """Add a node for the plugin `name`, and return its outputs.

        `lowered(graph, *inputs)` writes the same computation in standard ONNX ops. It becomes the node's function
        body, which the `convert` check runs in place of the plugin.
        """
        operands = [self.term(operand) for operand in inputs]
        # Without `plugin_namespace`, TensorRT-RTX would silently build the function body instead of the plugin.
        results = self.multi(name, len(outputs), *operands, plugin_version=version, plugin_namespace=namespace)
        node = self._nodes[-1]
        # A field may have any name, such as `count` or `name`, so the fields are not passed as keywords.
        node.attribute.extend(helper.make_attribute(*field) for field in fields.items() if field[1] is not None)
        node.attribute.sort(key=lambda attribute: attribute.name)
        node.domain = PLUGIN_DOMAIN
        for result, value in zip(results, outputs, strict=True):
            self._plugin_outputs.append(self._value_info(result.name, value))
        if lowered:
            body = Graph(self.precision)
            arguments = [Term(body, f"argument{index}", operand.dtype) for index, operand in enumerate(operands)]
            body_results = listed(lowered(body, *arguments))
            output_names = [
                body.cast(result, self.dtype(value)).name for result, value in zip(body_results, outputs, strict=True)
            ]
            constants = [helper.make_node("Constant", [], [tensor.name], value=tensor) for tensor in body._constants]
            node.overload = node.name  # gives each plugin node a function body of its own
            function = helper.make_function(
                PLUGIN_DOMAIN,
                name,
                [argument.name for argument in arguments],
                output_names,
                constants + body._nodes,
                [helper.make_opsetid("", OPSET)],
                attributes=[attribute.name for attribute in node.attribute],
                overload=node.overload,
            )
            self._functions.append(function)
        return [Term(self, result.name, self.dtype(value)) for result, value in zip(results, outputs, strict=True)]

    def model(
        self, inputs: Sequence[Value], outputs: Sequence[Value], names: Sequence[str] = (), checks_bounds: bool = True
    ) -> onnx.ModelProto:
        """Return the finished ONNX model, without the nodes and constants that no output depends on.

        The outputs get `names`, where those differ from each other and from the inputs'.
        """
        # TensorRT requires each output to be a distinct tensor that a layer computes. Others go through an Identity.
        intermediates = {name for node in self._nodes for name in node.output}
        output_infos: list[onnx.ValueInfoProto] = []
        for value in outputs:
            term = self.term(value)
            output = term if term.name in intermediates else term.then("Identity")
            output_infos.append(self._value_info(output.name, value))
            intermediates.discard(term.name)
        if len({*names, *(value.name for value in inputs)}) != len(outputs) + len(inputs):
            names = [info.name for info in output_infos]
        new_names = {info.name: name for info, name in zip(output_infos, names, strict=True)}
        further: dict[str, list[Extent]] = {}
        for value, name in zip(outputs, names, strict=True):
            if axes := self.about(value).padded:
                counts = [
                    axes[at].count.extent if at in axes else self.extent(value, at) for at in range(max(axes) + 1)
                ]
                further[name + padded.COUNT] = counts
        if self.exceeded and checks_bounds:
            passed = [self.term(room.extent).at_least(1).where(is_past, 0) for is_past, room in self.exceeded]
            further[padded.EXCEEDED] = [functools.reduce(Term.at_least, passed)]
        for name, numbers in further.items():
            term = self.ints(list(map(self.term, numbers))).to("int32")
            output_infos.append(helper.make_tensor_value_info(term.name, onnx_type(term.dtype), [len(numbers)]))
            new_names[term.name] = name

        needed = {info.name for info in output_infos}
        live_nodes = subgraphs.live_nodes(self._nodes, needed)
        input_infos = [self._value_info(value.name, value) for value in inputs]
        value_infos = [info for info in self._plugin_outputs if info.name in intermediates]
        constants = [tensor for tensor in self._constants if tensor.name in needed]
        graph = helper.make_graph(live_nodes, "paddle", input_infos, output_infos, constants, value_info=value_infos)
        subgraphs.rename(graph, new_names)
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(PLUGIN_DOMAIN, 1)]
        model = helper.make_model(graph, opset_imports=opsets, functions=self._functions, ir_version=10)
        if self.caveats:
            model.doc_string = "\n".join(dict.fromkeys(self.caveats))
        return model

    def _value_info(self, name: str, value: Value) -> onnx.ValueInfoProto:
        shape = [extent if extent >= 0 else None for extent in value.shape]
        return helper.make_tensor_value_info(name, onnx_type(self.dtype(value)), shape)

    def _unique_name(self, kind: str) -> str:
        return f"/{kind}_{next(self._name_counter)}"


def _output_dtype(kind: str, index: int, operands: Sequence[Term]) -> str:
    """Return the dtype that ONNX's schema gives an output of the op. If it does not tell, return the first input's."""
    if onnx.defs.has(kind):
        schema = onnx.defs.get_schema(kind)
        output = schema.outputs[: index + 1][-1]  # the last one may stand for any number of outputs
        for position, operand in enumerate(operands[: len(schema.inputs)]):
            if schema.inputs[position].type_str == output.type_str:
                return operand.dtype
        for dtype in ("bool", "int64"):
            if output.types == {f"tensor({dtype})"}:
                return dtype
    return operands[0].dtype


def listed(results: Term | Sequence[Term]) -> Sequence[Term]:
    """Return a converter's results as a sequence, even if it returned a single term."""
    return [results] if isinstance(results, Term) else results


def known(given: Any) -> list[Any] | None:
    """Return the numbers in a value, or in a list of numbers and values, as a flat list. Return None if any varies."""
    if isinstance(given, Value):
        return None if given.constant is None else given.constant.ravel().tolist()
    if not isinstance(given, list):
        return None if isinstance(given, Term) else [given]
    parts = [known(item) for item in given]
    if None in parts:
        return None
    return [number for part in parts for number in part or ()]


def fixed(given: Any, what: str) -> list[Any]:
    """Return the numbers in an operand that must be constant. Otherwise raise `Unsupported`, naming it `what`."""
    numbers = known(given)
    if numbers is None:
        raise Unsupported(f"its {what} must be constant")
    return numbers


def narrowed(array: Array, dtype: str, what: str) -> Array:
    """Convert `array` to `dtype`. Raise `Unsupported` if a finite element would overflow to infinity."""
    with np.errstate(over="ignore"):
        result = array.astype(dtype, copy=False)
    if result is not array and is_float(dtype):
        overflowed = np.isinf(result) & np.isfinite(array)
        if overflowed.any():
            raise Unsupported(f"{what} holds {float(array[overflowed][0]):g}, which is outside the range of {dtype}")
    return result
