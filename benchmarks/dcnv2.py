"""Times DCNv2 on this GPU: our plugin, the lowered route, torchvision, and a plain cuDNN convolution as a lower bound.

    python -m benchmarks.dcnv2 [--dtypes fp16 fp32 bf16 tf32] [--plugin-library FILE]... [--plugins DIR]

Each library adds two rows. If there is a folder, it says how DCNv2 maps to the last library. Any other is ours.
It prints a Markdown table for each dtype, and needs PyTorch and torchvision.
"""

import argparse
import itertools
import statistics
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from conformance.convert import whole
from conformance.precision import PRECISIONS
from conformance.program.model import Node, Program, Value
from conformance.runtime import edition
from conformance.system import folders
from conformance.system.workers import Worker
from conformance.targets import plugin_loading
from conformance.targets.builtin import Builtin


@dataclass
class Measured:
    """One table cell: the GPU time, the relative L2 error if it was checked, and the workspace in bytes."""

    microseconds: float
    error: float | None
    workspace: int

    def __str__(self) -> str:
        error = "" if self.error is None else f"{self.error:.1e}, "
        return f"**{self.microseconds:.1f}** ({error}{self.workspace / 2**20:.1f})"


_BASELINES = ("torchvision", "torchvision in a graph")
_TIMERS: dict[str, Callable[[], Measured]] = {}
"""In a worker, the function that times each row of the table. `prepare` fills it, and `measure` calls them."""


def program(layer: Any, nhwc: bool) -> Program:
    """Return the layer as Paddle would save it. A channels-last model wraps the op in transposes."""
    nodes: list[Node] = []

    def transposed(value: Value, order: list[int]) -> Value:
        if not nhwc:
            return value
        result = Value(f"{value.name}'", "float32", tuple(value.shape[axis] for axis in order))
        nodes.append(Node("transpose", [value], [result], {"perm": order}))
        return result

    order = [0, 2, 3, 1] if nhwc else [0, 1, 2, 3]
    inputs = [
        Value(name, "float32", tuple(getattr(layer, name).permute(order).shape)) for name in ("x", "offset", "mask")
    ]
    x, offset, mask = (transposed(value, [0, 3, 1, 2]) for value in inputs)
    weight = Value("weight", "float32", tuple(layer.weight.shape), layer.weight.float().cpu().numpy())
    y = Value("y", "float32", (*x.shape[:2], *mask.shape[2:]))
    attributes = {
        "strides": [layer.stride] * 2,
        "paddings": [1, 1],
        "dilations": [1, 1],
        "groups": 1,
        "deformable_groups": 1,
    }
    nodes.append(Node("deformable_conv", [x, offset, weight, mask], [y], attributes))
    return Program(inputs, nodes, [transposed(y, order)])


def ours(layer: Any, exact: Any, dtype: str, route: str, nhwc: bool, target: Builtin) -> Callable[[], Measured]:
    """Build our engine for the layer and compute its error against `exact`. Return a function that times it."""
    import torch

    from benchmarks.layers import channels_last, error
    from conformance.convert import mapped, registry
    from conformance.runtime import host
    from conformance.runtime.build import build
    from conformance.runtime.runner import Runner

    registry.load(target.folders)
    mapped.register(target.folders)
    plugin_loading.register(target)
    precision = PRECISIONS[dtype]

    def in_layout(tensor: Any) -> Any:
        return channels_last(tensor) if nhwc else tensor

    feeds = {
        name: in_layout(getattr(layer, name)).float().cpu().numpy().astype(precision.storage)
        for name in ("x", "offset", "mask")
    }
    spans = {name: host.Span(precision.storage, (array.shape,) * 3) for name, array in feeds.items()}
    model = whole.to_onnx(program(layer, nhwc), precision, route)
    runner = Runner(build(model, spans, dtype == "tf32", hosted=True)[0])
    output = torch.from_numpy(runner.run(feeds)[0].astype("float32")).cuda()
    timer = runner.timer(feeds)
    relative_error = error(output, in_layout(exact))
    return lambda: Measured(timer(), relative_error, runner.device_bytes)


def peer(run: Callable[[], Any], exact: Any = None, graph: bool = True) -> Measured:
    """Time the PyTorch function `run`, and compare its output with `exact` if that is given.

    With `graph`, it is timed in a CUDA graph. The error is then that of the last replay, which reveals any work that
    the capture missed.
    """
    import torch

    from benchmarks.layers import error
    from conformance.runtime import cuda

    outputs = [run()]  # lets cuDNN choose its algorithm

    def run_again() -> None:
        outputs[0] = None  # free the previous output first
        outputs[0] = run()

    torch.cuda.reset_peak_memory_stats()
    run_again()
    workspace = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    if graph:
        captured = cuda.Graph(run_again, 10)
        torch.cuda.synchronize()
        microseconds = captured.microseconds()
    else:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(6)]
        torch.cuda._sleep(100_000_000)  # lets the host queue every launch first, so that only GPU time counts
        for event in events:
            for _ in range(10):
                run_again()
            event.record()
        torch.cuda.synchronize()
        # Each interval is in milliseconds and covers ten runs.
        microseconds = statistics.median(100 * start.elapsed_time(end) for start, end in itertools.pairwise(events))
    return Measured(microseconds, None if exact is None else error(outputs[0], exact), workspace)


def prepare(shape: tuple[int, ...], dtype: str, target: Builtin) -> str:
    """Do the slow setup for one shape in this worker. Return a title that names the dtype, GPU and library versions."""
    import torch

    from benchmarks.layers import Layer, default_stream

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = dtype == "tf32"
    layer = Layer.random(shape, dtype)
    exact = layer.exact()

    def time_torchvision_eagerly() -> Measured:
        with default_stream():
            return peer(layer.torchvision, exact, graph=False)

    if target.plugin_libraries:
        for name in ("NHWC", "NCHW"):
            row = f"{target.plugin_libraries[0].name}, {name}"
            _TIMERS[row] = ours(layer, exact, dtype, "plugin", name == "NHWC", target)
        return ""
    for route, name in itertools.product(("plugin", "lowered"), ("NHWC", "NCHW")):
        _TIMERS[f"{route}, {name}"] = ours(layer, exact, dtype, route, name == "NHWC", target)
    if dtype != "bf16":  # torchvision has no bf16 kernel
        layer.torchvision()
        eager_row, graph_row = _BASELINES
        _TIMERS[eager_row] = time_torchvision_eagerly
        _TIMERS[graph_row] = partial(peer, layer.torchvision, exact)
    for name, order in (("NHWC", torch.channels_last), ("NCHW", torch.contiguous_format)):
        x, weight = (tensor.contiguous(memory_format=order) for tensor in (layer.x, layer.weight))
        convolve = partial(torch.nn.functional.conv2d, x, weight, None, layer.stride, 1)
        _TIMERS[f"plain cuDNN conv, {name}"] = partial(peer, convolve)
    torch.cuda.synchronize()
    tensorrt = edition.load()
    return f"{dtype} on {torch.cuda.get_device_name()}, {tensorrt.name} {tensorrt.version}, PyTorch {torch.__version__}"


def measure() -> dict[str, Measured]:
    """Time every row that `prepare` has set up."""
    return {name: timer() for name, timer in _TIMERS.items()}


def table(columns: dict[tuple[int, ...], dict[str, Measured]]) -> Iterator[str]:
    """Yield the lines of a Markdown table, with a column for each shape and the speedups over each baseline."""
    rows = {name: [column[name] for column in columns.values()] for name in next(iter(columns.values()))}
    baselines = [name for name in _BASELINES if name in rows]
    headings = [
        "N, C, H=W, stride",
        *(", ".join(map(str, shape)) for shape in columns),
        *(f"against {baseline}" for baseline in baselines),
    ]
    yield f"| {' | '.join(headings)} |\n" + "| --- " * len(headings) + "|"
    for name, row in rows.items():
        cells = [name, *map(str, row)]
        for baseline in baselines:
            speedups = [base.microseconds / cell.microseconds for base, cell in zip(rows[baseline], row, strict=True)]
            cells.append(f"{statistics.geometric_mean(speedups):.2f}x ({min(speedups):.2f}x)")
        yield f"| {' | '.join(cells)} |"


def main() -> None:
    from benchmarks import dcnv2  # a worker cannot import `__main__`
    from benchmarks.shapes import SHAPES

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", choices=PRECISIONS, default=["fp16", "fp32"])
    parser.add_argument("--plugin-library", type=Path, action="append", default=[], metavar="FILE")
    parser.add_argument("--plugins", action="append", default=[], metavar="DIR")
    options = parser.parse_args()
    targets = [Builtin(folders.discover())]
    for library in options.plugin_library:  # it has workers of its own, since it replaces the Python plugin there
        mapped = folders.discover(options.plugins if library == options.plugin_library[-1] else [])
        targets.append(Builtin(mapped, plugin_libraries=(library.resolve(),)))
    workers = {
        (shape, dtype, target): Worker(1800, edition.worker_environment(edition.tf32_override(dtype, False)))
        for shape, dtype, target in itertools.product(SHAPES, options.dtypes, targets)
    }
    print("A cell is **microseconds** (relative L2 error, MiB of workspace), or a geometric mean (and the least).")
    # The workers prepare in parallel. They then measure one at a time, so that each has the GPU to itself.
    with ThreadPoolExecutor(len(workers)) as pool:
        titles = dict(zip(workers, pool.map(lambda key: workers[key].call(dcnv2.prepare, *key), workers), strict=True))
        for dtype in options.dtypes:
            columns: dict[tuple[int, ...], dict[str, Measured]] = {shape: {} for shape in SHAPES}
            for shape, target in itertools.product(SHAPES, targets):
                columns[shape] |= workers[shape, dtype, target].call(dcnv2.measure)
            print("", titles[SHAPES[0], dtype, targets[0]], "", *table(columns), sep="\n", flush=True)


if __name__ == "__main__":
    main()
