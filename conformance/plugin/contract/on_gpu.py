"""The rules that need a GPU. The plugin is hosted, and given the inputs that it gets in the case."""

import gc
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx

from conformance.plugin.contract import Broken, try_rules
from conformance.plugin.contract.on_cpu import require_plugin
from conformance.precision import PRECISIONS, Array, Shape
from conformance.runtime import cuda, host
from conformance.runtime.build import Piece, Walk, build_engine
from conformance.runtime.cuda import Buffer
from conformance.runtime.host import Span
from conformance.runtime.plan import Plan, PluginStep
from conformance.runtime.runner import HostedPlugin, Runner

Feeds = Mapping[str, Array]

_FORMATS = {"HWC": 1, "HWC8": 8, "HWC16": 16, "CHW2": 2, "CHW4": 4, "CHW16": 16, "CHW32": 32}
"""The formats that are tried, each with the multiple to which it pads the channels."""


def broken_rules(converted: bytes, inputs: Mapping[str, Span], runs: Sequence[Feeds]) -> list[str]:
    model = onnx.load_from_string(converted)
    require_plugin(model)
    walk = Walk(model, inputs)
    values_by_run = [dict(feeds) for feeds in runs]  # every tensor so far, in each run
    for part in walk.parts(hosted=True):
        if isinstance(part, Piece):
            if not any(map(host.is_plugin, walk.after(part))):
                break
            runner = Runner(Plan([build_engine(part, walk.spans, False)], list(part.outputs)))
            for tensors in values_by_run:
                tensors.update(zip(part.outputs, runner.run(tensors), strict=True))
            continue
        rules = _Rules(
            part,
            walk.spans,
            [{name: {**walk.constants, **each}[name] for name in part.input} for each in values_by_run],
        )
        others = [rules.shape_state, rules.clone, rules.round_trip, rules.formats, rules.tactics]
        others += [rules.capture, rules.stream]
        if broken := try_rules([rules.memory]) or try_rules(others):
            return broken
        for tensors, outputs in zip(values_by_run, rules.expected, strict=True):
            tensors.update(zip(part.output, outputs, strict=True))
    return []


class _Call:
    """A plugin bound to fresh, guarded buffers."""

    def __init__(self, hosted: HostedPlugin, step: PluginStep, feeds: Feeds) -> None:
        self.hosted = hosted
        self._outputs = step.outputs
        self.buffers = {name: Buffer.holding(array) for name, array in feeds.items()}
        hosted.bind(self.buffers)
        cuda.call("cuCtxSynchronize")

    def run(self) -> list[Array]:
        self.hosted.enqueue()
        return self.results()

    def results(self) -> list[Array]:
        cuda.call("cuCtxSynchronize")
        for name, buffer in self.buffers.items():
            buffer.check_guards(name)
        return [self.buffers[name].read() for name in self._outputs]


class _Rules:
    def __init__(self, node: onnx.NodeProto, spans: Mapping[str, Span], runs: list[dict[str, Array]]) -> None:
        self._built, self._step = host.configure(node, spans)
        self._inputs = [spans[name] for name in node.input]
        self._spans = self._inputs + host.output_spans(self._built, self._inputs)
        self._runs = runs
        self.expected: list[list[Array]] = []
        """What a freshly loaded plugin gives in each run. The other rules demand the same bits."""
        self._captured: tuple[_Call, cuda.Graph] | None = None

    def memory(self) -> None:
        for feeds in self._runs:
            call = _Call(HostedPlugin(self._step), self._step, feeds)
            self.expected.append(call.run())
            for index, name in enumerate(self._step.inputs):
                if call.buffers[name].read().tobytes() != feeds[name].tobytes():
                    raise Broken(f"it changes its input {index}")

    def shape_state(self) -> None:
        hosted = HostedPlugin(self._step)
        for index in [*range(len(self._runs)), 0]:
            self._expect(self._call(hosted, index).run(), index, "a plugin that has run before")

    def clone(self) -> None:
        first = HostedPlugin(self._step)
        self._call(first, 0).run()
        second, last = HostedPlugin(self._step, host.clone(first.plugin)), max(len(self._runs) - 2, 0)
        calls = self._call(first, 0), self._call(second, last)  # both are told their shapes before either runs
        self._expect(calls[0].run(), 0, "a plugin whose clone was given other shapes")
        orphan = HostedPlugin(self._step, host.clone(second.plugin))
        self._expect(calls[1].run(), last, "a clone")
        first.release()
        second.release()
        del first, second, calls
        gc.collect()
        self._expect(self._call(orphan, 0).run(), 0, "a clone that outlives its original")

    def round_trip(self) -> None:
        self._expect(self._call(HostedPlugin(self._step, self._built), 0).run(), 0, "the plugin before it was saved")
        again = HostedPlugin(self._step).save()
        self._expect(self._call(HostedPlugin(again), 0).run(), 0, "a plugin loaded for the second time")

    def capture(self) -> None:
        call = self._call(HostedPlugin(self._step), 0)
        call.run()  # TensorRT also runs once before a capture
        for buffer in call.buffers.values():  # so that work which escapes the capture computes nothing useful
            buffer.poison(0)
        cuda.call("cuCtxSynchronize")
        self._captured = call, cuda.Graph(call.hosted.enqueue)

    def stream(self) -> None:
        """Replay the graph. It holds only the work that was on the stream, so any other work is now missing."""
        if self._captured:
            call, graph = self._captured
            cuda.call("cuCtxSynchronize")
            for name, buffer in call.buffers.items():
                if name in self._runs[0]:
                    buffer.write(self._runs[0][name])
                else:
                    buffer.poison()
            graph.launch()
            self._expect(call.results(), 0, "a replay of the stream's work")

    def formats(self) -> None:
        for layout in _FORMATS:
            if layouts := self._combination(layout):
                self._expect_close(layouts, f"in {layout}")

    def tactics(self) -> None:
        """Full TensorRT runs every tactic while it builds, and may pick any of them."""
        self._expect_close(["LINEAR"] * len(self._spans), "with linear tensors")

    def _combination(self, layout: str) -> list[str] | None:
        """Return `layout` for each tensor that the plugin takes in it, and linear for the others."""
        layouts: list[str] = []
        for position, span in enumerate(self._spans):
            choices = [layout, "LINEAR"] if len(span.extents) >= 3 else ["LINEAR"]
            for choice in choices:
                if host.supports_format(self._built, position, self._spans, [*layouts, choice], len(self._inputs)):
                    layouts.append(choice)
                    break
            else:
                return None
        return layouts if layout in layouts else None

    def _expect_close(self, layouts: list[str], setting: str) -> None:
        """Run every tactic for these layouts. Another kernel may round differently, so bits need not be equal."""
        plugin = host.clone(self._built)
        workspace, tactics = host.prepare(plugin, self._spans, layouts, len(self._inputs))
        if set(layouts) == {"LINEAR"}:
            tactics = [tactic for tactic in tactics if tactic != self._step.tactic]  # that one gave `expected`
        for tactic in tactics:
            outputs = self._run_in(host.attach(host.from_payload(host.to_payload(plugin))), layouts, workspace, tactic)
            for index, (output, expected) in enumerate(zip(outputs, self.expected[0], strict=True)):
                if not _is_close(output, expected):
                    raise Broken(f"{setting} and tactic {tactic}, output {index} differs from the default's")

    def _run_in(self, plugin: Any, layouts: list[str], workspace_bytes: int, tactic: int) -> list[Array]:
        """Run an attached plugin on the first inputs, stored in `layouts`. Return its outputs in linear order."""
        count = len(self._inputs)
        arrays = [self._runs[0][name] for name in self._step.inputs] + list(map(np.zeros_like, self.expected[0]))
        places = [_places(array.shape, layout) for array, layout in zip(arrays, layouts, strict=True)]
        buffers = []
        for array, (size, where) in zip(arrays, places, strict=True):
            stored = np.zeros(size, array.dtype)
            stored[where] = array
            buffers.append(Buffer.holding(stored))
        described = [host.describe(a.dtype.name, a.shape, layout) for a, layout in zip(arrays, layouts, strict=True)]
        sides = described[:count], described[count:]
        pointers = [buffer.pointer for buffer in buffers]
        workspace = Buffer((workspace_bytes,), "uint8")
        host.change_shapes(plugin, *sides)
        host.enqueue(plugin, tactic, *sides, pointers[:count], pointers[count:], workspace.pointer, cuda.stream())
        return [buffer.read()[where] for buffer, (_, where) in zip(buffers[count:], places[count:], strict=True)]

    def _call(self, hosted: HostedPlugin, index: int) -> _Call:
        return _Call(hosted, self._step, self._runs[index])

    def _expect(self, outputs: list[Array], index: int, who: str) -> None:
        if [each.tobytes() for each in outputs] != [each.tobytes() for each in self.expected[index]]:
            pairs = zip(outputs, self.expected[index], strict=True)
            is_close = all(each.shape == wanted.shape and _is_close(each, wanted) for each, wanted in pairs)
            hint = ", though only in the last bits, as when atomics add in any order" * is_close
            raise Broken(f"{who} gives other outputs than a freshly loaded plugin{hint}")


def _is_close(output: Array, expected: Array) -> bool:
    """Return whether the relative L2 error is within a few roundings. NaN and infinity must match exactly."""
    actual, wanted = output.astype(float), expected.astype(float)
    finite = np.isfinite(wanted)
    if not np.array_equal(actual[~finite], wanted[~finite], equal_nan=True):
        return False
    unit = max((each.unit for each in PRECISIONS.values() if each.storage == expected.dtype.name), default=0)
    return bool(np.linalg.norm(actual[finite] - wanted[finite]) <= 16 * unit * np.linalg.norm(wanted[finite]))


def _places(shape: Shape, layout: str) -> tuple[int, Any]:
    """Return how many elements a tensor occupies in one of TensorRT's formats, and the position of each element."""
    if layout == "LINEAR":
        return int(np.prod(shape)), np.arange(np.prod(shape, dtype=int)).reshape(shape)
    *outer, channels, height, width = shape
    padded = -(-channels // _FORMATS[layout]) * _FORMATS[layout]
    vector = padded if layout.startswith("HWC") else _FORMATS[layout]
    order = np.arange(np.prod(outer, dtype=int) * padded * height * width).reshape(
        -1, padded // vector, height, width, vector
    )
    return order.size, order.transpose(0, 1, 4, 2, 3).reshape(*outer, padded, height, width)[..., :channels, :, :]
