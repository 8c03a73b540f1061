"""DCNv2 on this GPU: our plugin, the lowered route, torchvision, and a plain cuDNN convolution as the floor.

    python -m benchmarks.dcnv2 [--dtypes fp16 fp32 bf16 tf32]

It prints a Markdown table for each dtype, and needs PyTorch and torchvision.
"""

import argparse
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from conformance import folders
from conformance.convert.program import Node, Program, Value
from conformance.precision import PRECISIONS
from conformance.runtime import edition
from conformance.workers import Worker


@dataclass
class Measured:
    microseconds: float
    error: float | None
    workspace: int

    def __str__(self) -> str:
        error = "" if self.error is None else f"{self.error:.1e}, "
        return f"**{self.microseconds:.1f}** ({error}{self.workspace / 2**20:.1f})"


def program(layer: Any, nhwc: bool) -> Program:
    """The layer as Paddle would save it. A channels-last model wraps the op in transposes."""
    nodes: list[Node] = []

    def transposed(value: Value, order: list[int]) -> Value:
        if nhwc:
            result = Value(f"{value.name}'", "float32", tuple(value.shape[axis] for axis in order))
            nodes.append(Node("transpose", [value], [result], {"perm": order}))
        return nodes[-1].outputs[0] if nhwc else value

    order = [0, 2, 3, 1] if nhwc else [0, 1, 2, 3]
    inputs = [
        Value(name, "float32", tuple(getattr(layer, name).permute(order).shape)) for name in ("x", "offset", "mask")
    ]
    x, offset, mask = (transposed(value, [0, 3, 1, 2]) for value in inputs)
    weight = Value("weight", "float32", tuple(layer.weight.shape), layer.weight.float().cpu().numpy())
    y = Value("y", "float32", (*x.shape[:2], *mask.shape[2:]))
    pairs = {"strides": [layer.stride] * 2, "paddings": [1, 1], "dilations": [1, 1]}
    nodes.append(
        Node("deformable_conv", [x, offset, weight, mask], [y], {**pairs, "groups": 1, "deformable_groups": 1})
    )
    return Program(inputs, nodes, [transposed(y, order)])


def ours(layer: Any, exact: Any, dtype: str, route: str, nhwc: bool) -> Measured:
    import torch

    from benchmarks.layers import channels_last, error
    from conformance.convert.registry import to_onnx
    from conformance.runtime import host
    from conformance.runtime.build import build
    from conformance.runtime.runner import Runner

    for folder in folders.discover():
        folder.load("convert")
        host.register(folder)
    precision, arrange = PRECISIONS[dtype], channels_last if nhwc else lambda tensor: tensor
    feeds = {
        name: arrange(getattr(layer, name)).float().cpu().numpy().astype(precision.storage)
        for name in ("x", "offset", "mask")
    }
    spans = {name: host.Span(precision.storage, (array.shape,) * 3) for name, array in feeds.items()}
    runner = Runner(build(to_onnx(program(layer, nhwc), precision, route), spans, dtype == "tf32", hosted=True)[0])
    output = torch.from_numpy(runner.run(feeds)[0].astype("float32")).cuda()
    return Measured(runner.timer(feeds)(), error(output, arrange(exact)), runner.device_bytes)


def peer(run: Callable[[], Any], exact: Any = None) -> Measured:
    import torch

    from benchmarks.layers import error
    from conformance.runtime import cuda

    run()  # lets cuDNN choose its algorithm
    torch.cuda.reset_peak_memory_stats()
    output = run()
    workspace = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    wrong = None if exact is None else error(output, exact)
    run()  # leaves in PyTorch's cache all that the capture will allocate
    return Measured(cuda.Graph(run, 10).microseconds(), wrong, workspace)


def table(dtype: str) -> str:
    from functools import partial

    import torch

    from benchmarks.layers import SHAPES, Layer

    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = dtype == "tf32"
    rows: dict[str, list[Measured]] = {}
    for shape in SHAPES:
        layer = Layer.random(shape, dtype)
        exact = layer.torchvision(torch.float64)
        cells = {"torchvision, NCHW": peer(layer.torchvision, exact)} if dtype != "bf16" else {}  # it has no bf16
        for route in ("plugin", "lowered"):
            cells.update(
                {f"{route}, {name}": ours(layer, exact, dtype, route, name == "NHWC") for name in ("NHWC", "NCHW")}
            )
        for name, order in (("NHWC", torch.channels_last), ("NCHW", torch.contiguous_format)):
            x, weight = (each.contiguous(memory_format=order) for each in (layer.x, layer.weight))
            cells[f"plain cuDNN conv, {name}"] = peer(
                partial(torch.nn.functional.conv2d, x, weight, None, layer.stride, 1)
            )
        for name, cell in cells.items():
            rows.setdefault(name, []).append(cell)

    (first, base), used = next(iter(rows.items())), edition.load()
    lines = [f"{dtype} on {torch.cuda.get_device_name()}, {used.name} {used.version}, PyTorch {torch.__version__}", ""]
    headings = [", ".join(map(str, shape)) for shape in SHAPES]
    lines += [
        f"| N, C, H=W, stride | {' | '.join(headings)} | speed against {first} |",
        "| --- " * (len(SHAPES) + 2) + "|",
    ]
    for name, row in rows.items():
        speeds = [theirs.microseconds / cell.microseconds for theirs, cell in zip(base, row, strict=True)]
        mean = f"{statistics.geometric_mean(speeds):.2f}x (least {min(speeds):.2f}x)"
        lines.append(f"| {name} | {' | '.join(map(str, row))} | {mean} |")
    return "\n".join(lines)


def main() -> None:
    from benchmarks import dcnv2  # a worker cannot import `__main__`

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", choices=PRECISIONS, default=["fp16", "fp32"])
    print("Each cell is **microseconds** (relative L2 error, MiB of workspace).")
    for dtype in parser.parse_args().dtypes:
        worker = Worker(1800, edition.worker_environment(dtype == "tf32"))
        print("\n" + worker.call(dcnv2.table, dtype), flush=True)
        worker.close()


if __name__ == "__main__":
    main()
