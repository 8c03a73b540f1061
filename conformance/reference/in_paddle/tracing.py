"""Traces an op record into a saved program."""

import contextlib
import dataclasses
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from conformance.cases.graphs.recipe import DrawnGraph
from conformance.cases.lazy import paddle
from conformance.cases.ops import OpSubject
from conformance.cases.record import Op
from conformance.cases.setup import Declared, Setup
from conformance.cases.variants import kept
from conformance.precision import PRECISIONS, Shape, is_float
from conformance.program import keeping
from conformance.program.traces import Trace, Traces

Traced = OpSubject | DrawnGraph


@contextlib.contextmanager
def static() -> Iterator[tuple[Any, Any]]:
    """Enter static mode, and yield a main and a startup program with their own names and scope."""
    paddle.enable_static()
    try:
        main = paddle.static.Program()
        startup = paddle.static.Program()
        with (
            paddle.static.scope_guard(paddle.static.Scope()),
            paddle.utils.unique_name.guard(),
            paddle.static.program_guard(main, startup),
        ):
            yield main, startup
    finally:
        paddle.disable_static()


def declarations(traced: Traced, point: str) -> tuple[Setup, dict[str, Declared]]:
    """Call the record at one of its shapes. Return its `Setup`, and the tensors that it declared, by name."""
    tensors: dict[str, Declared] = {}

    def make_tensor(declared: Declared) -> Any:
        first_declaration = tensors.setdefault(declared.name, declared)
        return _placeholder(first_declaration, declared.shape)

    with static():
        setup, _ = traced.call(point, make_tensor)
    return setup, tensors


def save(traced: Traced, points: Sequence[Mapping[str, Declared]]) -> bytes:
    """Return the record's saved program, without weights. An extent is dynamic if it differs between the `points`."""
    inputs = []

    def make_tensor(declared: Declared) -> Any:
        shapes = [point[declared.name].shape for point in points]
        shape = tuple(extents[0] if len(set(extents)) == 1 else -1 for extents in zip(*shapes, strict=True))
        tensor = _placeholder(points[0][declared.name], shape)
        if not points[0][declared.name].is_weight:
            inputs.append(tensor)
        return tensor

    with tempfile.TemporaryDirectory() as folder, static() as (main, startup):
        _, outputs = traced.call("opt", make_tensor)
        if traced.variant:
            traced.variant.edit(main)
        executor = paddle.static.Executor(paddle.CPUPlace())
        executor.run(startup)
        paddle.static.save_inference_model(f"{folder}/model", inputs, outputs, executor, program=main)
        # With FLAGS_enable_pir_api=0, Paddle writes the format of 2.x.
        saved = next(path for path in Path(folder).iterdir() if path.suffix in (".json", ".pdmodel")).read_bytes()
    return keeping.marked(saved, [kept.LAYER]) if f"/{kept.LAYER}/".encode() in saved else saved


def pattern_of(record: Op, subjects: Iterable[OpSubject]) -> Traces:
    """Trace the own cases of a pattern's record. A dynamic one is saved at its largest shape."""
    cases = {}
    for subject in subjects:
        dtype = subject.axes["dtype"]
        key = repr({**subject.axes, "dtype": dtype in PRECISIONS or dtype})  # all floats are traced alike
        if not (subject.variant or subject.invalid or key in cases):
            tensors = declarations(subject, "max")[1]
            as_inputs = {name: dataclasses.replace(each, is_weight=False) for name, each in tensors.items()}
            weights = tuple(name for name, each in tensors.items() if each.is_weight)
            cases[key] = Trace(save(subject, [as_inputs]).decode(), tuple(tensors), weights)
    return Traces(record.name, record.fingerprint, tuple(cases.values()))


def _placeholder(declared: Declared, shape: Shape) -> Any:
    """Add an input, or a parameter filled with zeros, to the current program. All floats are traced in fp32."""
    dtype = "float32" if is_float(declared.dtype) else declared.dtype
    if declared.is_weight:
        zero = paddle.nn.initializer.Constant()
        parameter = paddle.create_parameter(list(shape), dtype, name=declared.name, default_initializer=zero)
        if dtype == "bool":  # some ops refuse booleans that have a gradient
            parameter.stop_gradient = True
        return parameter
    return paddle.static.data(declared.name, list(shape), dtype)
