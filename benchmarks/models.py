"""Times whole models and stacks of fully connected (FC) layers on this GPU, each next to an alternative.

    python -m benchmarks.models [--bundle FILE]

Make the bundle with `--tier nightly -m "model or fc"`. An engine's outputs are checked before it is timed, and its
alternative is timed in the same run. The FC table needs PyTorch, through which it calls cuBLAS.
"""

import argparse
import contextlib
import dataclasses
import os
import statistics
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from conformance.cases import catalog
from conformance.cases.case import Case
from conformance.checks.registry import perform
from conformance.convert import layout
from conformance.reference.bundle import Bundle
from conformance.reference.store import PaddleStore
from conformance.stages.case_run import CaseRun
from conformance.stages.workers import Workers
from conformance.system import folders
from conformance.targets.base import Feeds, Kernels, Source
from conformance.targets.builtin import Builtin

_LABS = min(len(os.sched_getaffinity(0)), 12)


@dataclasses.dataclass(frozen=True)
class WithoutAdd(Builtin):
    """The built-in target, with an NHWC pass in which elementwise_add ends a channels-first region."""

    def convert(self, source: Source) -> bytes:
        layout.BROADCASTING.remove("add")
        try:
            return super().convert(source)
        finally:
            layout.BROADCASTING.add("add")


def engine(target: Builtin, saved: bytes, kernels: Kernels, feeds: Feeds) -> float:
    """Load a saved engine, and return the median of five timings in microseconds."""
    timer = target.load_with(saved, kernels).timer(feeds)
    return statistics.median(timer() for _ in range(5))


def warm_up() -> None:
    """Load PyTorch in advance. That takes seconds, and does not need exclusive use of the GPU."""
    import torch

    import benchmarks.layers  # noqa: F401

    torch.cuda.init()


def cublas(source: Source, feeds: Feeds) -> float:
    """Return the microseconds of the same FC stack in cuBLASLt, with one call for each layer, its bias and ReLU."""
    import torch

    from benchmarks.dcnv2 import peer
    from conformance.runtime import cuda

    torch.cuda.set_stream(torch.cuda.ExternalStream(cuda.stream()))
    torch.backends.cuda.matmul.allow_tf32 = source.precision.name == "tf32"
    in_float64 = {
        name: torch.tensor(array.astype("float64")).cuda() for name, array in {**source.weights, **feeds}.items()
    }
    in_engine_dtype = {name: tensor.to(getattr(torch, source.precision.storage)) for name, tensor in in_float64.items()}

    def stack(tensors: dict[str, torch.Tensor], fused: bool) -> torch.Tensor:
        x = tensors["x"]
        for index in range(len(source.weights) // 2):
            operands = tensors[f"bias{index}"], x, tensors[f"weight{index}"]
            x = torch._addmm_activation(*operands) if fused else torch.addmm(*operands).relu()
        return x

    measured = peer(lambda: stack(in_engine_dtype, fused=True), stack(in_float64, fused=False))
    if not (measured.error or 0) < 100 * source.precision.unit:
        raise ValueError(f"cuBLAS's result is off by {measured.error}")
    return measured.microseconds


def measure(bundle: Path | None, wanted: Sequence[tuple[Builtin, Case]]) -> list[list[float]]:
    """Return a row of microseconds for each case: TensorRT's time, followed by cuBLAS's for an FC stack."""
    from benchmarks import models  # a worker cannot import `__main__`

    rows = []
    with contextlib.closing(open_lab(bundle)) as workers:
        for target, case in wanted:
            case_run = CaseRun(workers, target, case)
            if (result := perform(case_run, "accuracy")).outcome != "passed":
                raise SystemExit(f"{case.id}: accuracy {result.outcome}: {result.reason}")
            is_stack = case.subject.name == "fc"
            if is_stack:
                with workers.gpu():
                    case_run.builder.call(models.warm_up)
            saved = case_run.built.saved
            kernels = case_run.ran.kernels
            feeds = case_run.feeds[0]
            with workers.gpu(alone=True):
                row = [case_run.builder.call(models.engine, target, saved, kernels, feeds)]
                if is_stack:
                    row.append(case_run.builder.call(models.cublas, case_run.source, feeds))
            rows.append(row)
    return rows


def open_lab(bundle: Path | None) -> Workers:
    return Workers(Bundle(bundle) if bundle else PaddleStore(folders.discover(), 0, 900), 900)


def main() -> None:
    from benchmarks import models

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bundle", type=Path, metavar="FILE")
    bundle = parser.parse_args().bundle
    plugins = folders.discover()
    records = catalog.load(plugins)
    ours = Builtin(plugins)
    with contextlib.closing(open_lab(bundle)) as workers:
        if workers.machine.no_gpu:
            raise SystemExit(f"not-run: {workers.machine.no_gpu}")
        print(f"Microseconds on {workers.machine.gpu}, {workers.machine.edition} {workers.machine.tensorrt}\n")

    variants: dict[str, tuple[Builtin, Case]] = {}
    for dtype in ("fp32", "fp16"):
        yolo = records.subject(f"ppyolov2-{dtype}-640")
        resnet = Case(records.subject(f"resnet50-{dtype}-nhwc"))
        variants[f"PP-YOLOv2, {dtype}, lowered"] = ours, Case(yolo, "lowered")
        variants[f"PP-YOLOv2, {dtype}, with the plugins"] = ours, Case(yolo, "plugin")
        variants[f"ResNet50 NHWC, {dtype}, with add in the pass"] = ours, resnet
        variants[f"ResNet50 NHWC, {dtype}, without"] = models.WithoutAdd(plugins), resnet
    stacks = [Case(config) for config in records.subjects("fc").values() if config.is_timed]
    groups = [[(ours, case) for case in stacks[start::_LABS]] for start in range(_LABS)]
    # The engines are built in parallel, but each has the GPU to itself while it is timed.
    with ThreadPoolExecutor(_LABS) as pool:
        rows = pool.map(lambda variant: measure(bundle, [variant]), variants.values())
        for name, [[microseconds]] in zip(variants, rows, strict=True):
            print(f"- {name}: {microseconds:.0f}", flush=True)
        times_by_group = list(pool.map(lambda group: measure(bundle, group), groups))
    print("\n| dtype | batch | width | depth | TensorRT | cuBLAS |\n" + "| --- " * 6 + "|")
    for index, case in enumerate(stacks):
        cells = [str(case.subject.axes[axis]) for axis in ("dtype", "batch", "width", "depth")]
        cells += [f"{microseconds:.1f}" for microseconds in times_by_group[index % _LABS][index // _LABS]]
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    main()
