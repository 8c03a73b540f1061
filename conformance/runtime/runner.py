"""Loads a plan and runs it on the GPU."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

import numpy as np

from conformance.errors import Finding, NotRun
from conformance.onnx_tools import padded
from conformance.oracle.sketch import Sketch
from conformance.precision import Array, Shape
from conformance.runtime import cuda, formats, host, listeners, plugin_errors, shape_expressions
from conformance.runtime.bindings import EDITION, LOG, dtype_name, trt
from conformance.runtime.cuda import Buffer
from conformance.runtime.inspector import FusedLayer, fused_layers
from conformance.runtime.plan import EngineStep, Plan, PluginStep, profile_for

_LAUNCHES = 10
"""Launches in one timed graph, so that the gap between replays hardly counts."""
_PROFILED_RUNS = 15


def is_sized_by_data(shape: Any) -> bool:
    return -1 in tuple(shape)


class _Allocator(trt.IOutputAllocator):
    """Gives memory to an output whose shape is known only once the engine runs, as after a NonMaxSuppression."""

    def __init__(self, name: str, dtype: str, buffers: dict[str, Buffer]) -> None:
        trt.IOutputAllocator.__init__(self)
        self._name, self._dtype, self._buffers = name, dtype, buffers
        self._shape: Shape = (0,)
        buffers[name] = Buffer((0,), "uint8")

    def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
        self._buffers[self._name] = Buffer((size,), "uint8")
        return self._buffers[self._name].pointer

    def reallocate_output_async(self, name: str, memory: int, size: int, alignment: int, stream: int) -> int:
        return self.reallocate_output(name, memory, size, alignment)

    def notify_shape(self, name: str, shape: Any) -> None:
        self._shape = tuple(shape)

    def read(self) -> Array:
        return np.frombuffer(self._buffers[self._name].read(), self._dtype, math.prod(self._shape)).reshape(self._shape)


def _read(buffer: Buffer, shape: Shape, layout: str) -> Array:
    return formats.linear(buffer.read(), shape, layout)


def _profile(engine: Any, name: str, number: int) -> list[Shape]:
    return [tuple(shape) for shape in engine.get_tensor_profile_shape(name, number)]


class Engine:
    """One engine with a context of its own."""

    def __init__(self, step: EngineStep, kernels: bytes | None = None) -> None:
        self._step = step
        self._on_host: dict[str, Array] = {}
        self.allocators: dict[str, _Allocator] = {}
        self.readers: dict[str, Callable[[], Array]] = {}
        """For each output, a function that fetches it."""
        self._engine = LOG.require(_runtime().deserialize_cuda_engine(step.engine), "load the plan")
        self._context, self._kernels = EDITION.context(self._engine, kernels)
        LOG.require(self._context, "create an execution context")
        self.device_bytes: int = self._engine.device_memory_size_v2

    def compiled(self) -> bytes:
        return b"" if self._kernels is None else bytes(LOG.require(self._kernels.serialize(), "save its kernels"))

    def bind(self, buffers: dict[str, Buffer]) -> None:
        """Take inputs from `buffers`, and add poisoned outputs to it."""
        engine, context = self._engine, self._context
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        shapes = {name: buffers[name].shape for name in names if name not in self._step.outputs}
        self._on_host, self.readers = {}, {}
        profile = self._choose_profile(shapes)
        layouts = {name: engine.get_tensor_format(name, profile).name for name in names}
        for name, shape in shapes.items():
            given, wanted = buffers[name], dtype_name(engine.get_tensor_dtype(name))
            if given.dtype != wanted:
                raise Finding("dtype", f"the engine takes {name} as {wanted}, not {given.dtype}")
            LOG.require(context.set_input_shape(name, shape), f"take {name} in shape {shape}")
            if engine.get_tensor_location(name) == trt.TensorLocation.HOST:  # its elements give a shape
                self._on_host[name] = given.read()
                LOG.require(context.set_tensor_address(name, self._on_host[name].ctypes.data), f"bind {name}")
            elif layouts[name] != "LINEAR":
                buffers[name] = Buffer.holding(formats.stored(given.read(), layouts[name]))
        self.allocators = {}
        for name in self._step.outputs:
            found = context.get_tensor_shape(name)
            LOG.require(found.__len__() >= 0, f"work out the shape of {name}")
            dtype = dtype_name(engine.get_tensor_dtype(name))
            if is_sized_by_data(found):
                self.allocators[name] = _Allocator(name, dtype, buffers)
                self.readers[name] = self.allocators[name].read
                LOG.require(context.set_output_allocator(name, self.allocators[name]), f"bind {name}")
            else:
                buffers[name] = Buffer(formats.stored_shape(tuple(found), layouts[name]), dtype)
                self.readers[name] = partial(_read, buffers[name], tuple(found), layouts[name])
        for name in set(names) - self._on_host.keys() - self.allocators.keys():
            LOG.require(context.set_tensor_address(name, buffers[name].pointer), f"bind {name}")

    def _choose_profile(self, shapes: Mapping[str, Shape]) -> int:
        engine, count = self._engine, self._engine.num_optimization_profiles
        if count <= 1:
            return 0
        profiles = [{name: _profile(engine, name, number) for name in shapes} for number in range(count)]
        number = profile_for(shapes, profiles)
        if number != self._context.active_optimization_profile:
            switched = self._context.set_optimization_profile_async(number, cuda.stream())
            LOG.require(switched is not False, f"switch to profile {number}")
        return number

    def enqueue(self) -> None:
        LOG.require(self._context.execute_async_v3(cuda.stream()), "run the engine")
        plugin_errors.raise_if_any("run the engine")

    def layers(self) -> list[FusedLayer]:
        """Run the bound engine with a profiler, which stays attached, and return each layer's median time."""
        self._context.profiler = self._profiler = listeners.Profiler()
        runs = []
        for _ in range(_PROFILED_RUNS):
            self._profiler.microseconds = {}
            self.enqueue()  # with a profiler, this waits for the GPU
            runs.append(self._profiler.microseconds)
        medians = {name: float(np.median([run.get(name, 0) for run in runs])) for name in runs[-1]}
        return fused_layers(_information(self._engine), medians, {})

    def watched(self) -> list[FusedLayer]:
        """Run the bound engine once, and return its layers with what it hands over of their results."""
        self._watcher = listeners.Watcher()
        if not hasattr(self._context, "unfused_tensors_debug_state"):
            raise NotRun(f"{EDITION.name} {EDITION.version} does not hand over the tensors between its layers")
        self._context.set_debug_listener(self._watcher)
        self._context.unfused_tensors_debug_state = True
        self.enqueue()
        cuda.call("cuCtxSynchronize")
        self._context.unfused_tensors_debug_state = False
        return fused_layers(_information(self._engine), {}, self._watcher.seen)

    def save(self) -> EngineStep:
        return dataclasses.replace(self._step, engine=bytes(LOG.require(self._engine.serialize(), "save the engine")))


class HostedPlugin:
    """A plugin between engines. As in an engine, what runs is a clone attached to the context."""

    def __init__(self, step: PluginStep, plugin: Any = None) -> None:
        """Load the step's plugin, or use `plugin` in its place."""
        self._step = step
        self._loaded = plugin or host.from_payload(step.payload)
        self.plugin = host.attach(self._loaded)
        self.device_bytes = step.workspace

    def bind(self, buffers: dict[str, Buffer]) -> None:
        """Take inputs from `buffers`, and add poisoned outputs and a workspace to it."""
        step = self._step
        inputs = [buffers[name] for name in step.inputs]
        given = [each.shape for each in inputs]
        if step.shapes is None:
            shapes = host.output_shapes(self.plugin, given)
        else:
            shapes = shape_expressions.evaluate(step.shapes, given)
        outputs = [Buffer(shape, dtype) for shape, dtype in zip(shapes, step.output_dtypes, strict=True)]
        self._outputs = outputs
        workspace = buffers[f"the workspace for {step.outputs[0]}"] = Buffer((step.workspace,), "uint8")
        buffers.update(zip(step.outputs, outputs, strict=True))
        described = [[host.describe(each.dtype, each.shape) for each in side] for side in (inputs, outputs)]
        pointers = [[each.pointer for each in side] for side in (inputs, outputs)]
        self._arguments = (*described, *pointers, workspace.pointer)
        host.change_shapes(self.plugin, *described)

    def enqueue(self) -> None:
        host.enqueue(self.plugin, self._step.tactic, *self._arguments, cuda.stream())

    def layers(self) -> list[FusedLayer]:
        return [self._as_layer()._replace(microseconds=cuda.microseconds(self.enqueue))]

    def watched(self) -> list[FusedLayer]:
        self.enqueue()
        return [self._as_layer()._replace(sketches=[Sketch.of(each.read()) for each in self._outputs])]

    def _as_layer(self) -> FusedLayer:
        step = self._step
        name = f"the hosted plugin {step.payload.name} for {step.outputs[0]}"
        return FusedLayer(name, step.outputs, None, step.inputs, step.outputs, plugin=step.payload.name)

    def release(self) -> None:
        host.release(self.plugin)
        host.release(self._loaded)

    def save(self) -> PluginStep:
        return dataclasses.replace(self._step, payload=host.to_payload(self._loaded))


class Runner:
    def __init__(self, plan: Plan, kernels: Mapping[int, bytes] | None = None) -> None:
        """Load the plan. With `kernels`, which may be empty, each engine gets a kernel cache that starts from them."""
        cuda.stream()  # makes the context current
        self._plan = plan
        self._constants = {name: Buffer.holding(array) for name, array in plan.constants.items()}
        self.steps = [
            Engine(step, None if kernels is None else kernels.get(index, b""))
            if isinstance(step, EngineStep)
            else HostedPlugin(step)
            for index, step in enumerate(plan.steps)
        ]
        self.buffers: dict[str, Buffer] = {}
        self.kernel_dtypes: set[str] = set()
        self.device_bytes = sum(step.device_bytes for step in self.steps)

    def bind(self, feeds: Mapping[str, Array]) -> None:
        feeds = {name: x.astype("float32") if x.dtype.name == self._plan.half else x for name, x in feeds.items()}
        self.buffers = {**self._constants, **{name: Buffer.holding(array) for name, array in feeds.items()}}
        for step in self.steps:
            step.bind(self.buffers)

    def enqueue(self) -> None:
        for step in self.steps:
            step.enqueue()

    def collect(self) -> list[Array]:
        readers = {name: read for step in self.steps if isinstance(step, Engine) for name, read in step.readers.items()}
        outputs = {name: readers.get(name, self.buffers[name].read)() for name in self._plan.outputs}
        if half := self._plan.half:
            outputs = {name: x.astype(half) if x.dtype == np.float32 else x for name, x in outputs.items()}
        cuda.call("cuCtxSynchronize")  # a fault on any stream belongs to this run, not the next
        for name, buffer in self.buffers.items():
            buffer.check_guards(name)
        return padded.trimmed(outputs)

    def _allocators(self) -> dict[str, _Allocator]:
        return {name: each for step in self.steps if isinstance(step, Engine) for name, each in step.allocators.items()}

    def run(self, feeds: Mapping[str, Array]) -> list[Array]:
        self.bind(feeds)
        cuda.LAUNCHED_DTYPES.clear()
        self.enqueue()
        self.kernel_dtypes |= cuda.LAUNCHED_DTYPES
        return self.collect()

    def timer(self, feeds: Mapping[str, Array]) -> Callable[[], float]:
        """Return a function that measures one run in microseconds. All the slow work is done here.

        An engine that waits for the GPU between its kernels, as one with a loop does, cannot be captured in a CUDA
        graph. It is launched directly, so its time includes those waits.
        """
        self.run(feeds)
        if not self._allocators():
            try:
                return cuda.Graph(self.enqueue, _LAUNCHES).microseconds
            except Finding:
                if any(isinstance(step, HostedPlugin) for step in self.steps):
                    raise
                self.run(feeds)  # this raises if more has gone wrong than the capture
        return partial(cuda.microseconds, self.enqueue)

    def layers(self, feeds: Mapping[str, Array]) -> list[FusedLayer]:
        """Time each layer by itself. Later runs of this runner are slower."""
        self.run(feeds)
        return [layer for step in self.steps for layer in step.layers()]

    def watched(self, feeds: Mapping[str, Array]) -> tuple[list[FusedLayer], list[Array]]:
        """Run once. Return the layers with sketches of their results, and the outputs."""
        self.bind(feeds)
        return [layer for step in self.steps for layer in step.watched()], self.collect()

    def compiled(self) -> dict[int, bytes]:
        """Return the kernel cache of each engine, by its position in the plan."""
        return {index: step.compiled() for index, step in enumerate(self.steps) if isinstance(step, Engine)}

    def save(self) -> bytes:
        return dataclasses.replace(self._plan, steps=[step.save() for step in self.steps]).pack()


def describe(plan: bytes) -> tuple[list[tuple[Any, ...]], list[tuple[Any, ...]]]:
    """Return the name, dtype and shape of an engine's inputs and of its outputs. An input also has its profiles."""
    cuda.stream()  # makes the context current
    engine = LOG.require(_runtime().deserialize_cuda_engine(plan), "load the plan")
    inputs: list[tuple[Any, ...]] = []
    outputs: list[tuple[Any, ...]] = []
    for name in map(engine.get_tensor_name, range(engine.num_io_tensors)):
        described = name, dtype_name(engine.get_tensor_dtype(name)), tuple(engine.get_tensor_shape(name))
        if engine.get_tensor_mode(name) != trt.TensorIOMode.INPUT:
            outputs.append(described)
        elif -1 in described[2]:
            inputs.append(
                (*described, [_profile(engine, name, each) for each in range(engine.num_optimization_profiles)])
            )
        else:
            inputs.append(described)
    return inputs, outputs


def inspected(plan: Plan) -> list[str]:
    """Return what the engine inspector says of each of the plan's engines, as JSON. That needs the GPU."""
    cuda.stream()  # makes the context current
    plans = (step.engine for step in plan.steps if isinstance(step, EngineStep))
    return [_information(LOG.require(_runtime().deserialize_cuda_engine(each), "load the plan")) for each in plans]


def _information(engine: Any) -> str:
    return engine.create_engine_inspector().get_engine_information(trt.LayerInformationFormat.JSON)


@cache
def _runtime() -> Any:
    runtime = LOG.create(trt.Runtime, "create a runtime")
    if hasattr(runtime, "engine_host_code_allowed"):  # a version-compatible plan holds a runtime of its own
        runtime.engine_host_code_allowed = True
    return runtime
