"""Whole models and FC stacks on this GPU, each beside its alternative in the same run.

    python -m benchmarks.models [--bundle FILE]

The bundle is that of `--tier nightly -m "model or fc"`. An engine's outputs are checked before it is timed. The FC
table needs PyTorch, which calls cuBLAS.
"""

import argparse
import contextlib
import dataclasses
import statistics
from pathlib import Path

from conformance import catalog, folders
from conformance.checks.lab import Lab
from conformance.checks.steps import perform
from conformance.checks.trial import Trial
from conformance.convert import layout
from conformance.matrix.case import Case, Config
from conformance.reference.bundle import Bundle
from conformance.reference.store import PaddleStore
from conformance.targets.base import Feeds, Source
from conformance.targets.builtin import Builtin


@dataclasses.dataclass(frozen=True)
class WithoutAdd(Builtin):
    """The NHWC pass as it would be if elementwise_add ended a region."""

    def convert(self, source: Source) -> bytes:
        layout.BROADCASTING.remove("add")
        try:
            return super().convert(source)
        finally:
            layout.BROADCASTING.add("add")


def latency(trial: Trial) -> float:
    for check in ("accuracy", "latency"):
        if (result := perform(trial, check)).outcome != "passed":
            raise SystemExit(f"{trial.case.id}: {check} {result.outcome}: {result.reason}")
    return statistics.median(result.latency_us or ())


def cublas(source: Source, feeds: Feeds) -> float:
    """The same stack, as one call of cuBLASLt for each layer with its bias and ReLU."""
    import torch

    from benchmarks.dcnv2 import peer
    from conformance.runtime import cuda

    torch.cuda.set_stream(torch.cuda.ExternalStream(cuda.stream()))
    torch.backends.cuda.matmul.allow_tf32 = source.precision.name == "tf32"
    tensors = {
        name: torch.tensor(array.astype("float64")).cuda() for name, array in {**source.weights, **feeds}.items()
    }
    narrow = {name: tensor.to(getattr(torch, source.precision.storage)) for name, tensor in tensors.items()}

    def stack(given: dict[str, torch.Tensor]) -> torch.Tensor:
        x = given["x"]
        for index in range(len(source.weights) // 2):
            operands = given[f"bias{index}"], x, given[f"weight{index}"]
            x = torch._addmm_activation(*operands) if given is narrow else torch.addmm(*operands).relu()
        return x

    measured = peer(lambda: stack(narrow), stack(tensors))
    if not (measured.error or 0) < 100 * source.precision.unit:
        raise ValueError(f"cuBLAS's result is off by {measured.error}")
    return measured.microseconds


def main() -> None:
    from benchmarks import models  # a worker cannot import `__main__`

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--bundle", type=Path, metavar="FILE")
    bundle, plugins = parser.parse_args().bundle, folders.discover()
    records, ours = catalog.load(plugins), Builtin(plugins)
    with contextlib.closing(Lab(Bundle(bundle) if bundle else PaddleStore(plugins, 0, 900), 900)) as lab:
        if lab.machine.no_gpu:
            raise SystemExit(f"not-run: {lab.machine.no_gpu}")

        def timed(config: Config, target: Builtin = ours, route: str | None = None) -> float:
            return latency(Trial(lab, target, Case(config, route)))

        print(f"Microseconds on {lab.machine.gpu}, {lab.machine.edition} {lab.machine.tensorrt}\n")
        for dtype in ("fp32", "fp16"):
            yolo, resnet = records.config(f"ppyolov2-{dtype}-640"), records.config(f"resnet50-{dtype}-nhwc")
            lowered, plugin = (timed(yolo, route=route) for route in ("lowered", "plugin"))
            print(f"- PP-YOLOv2, {dtype}: {lowered:.0f} lowered, {plugin:.0f} with the plugins", flush=True)
            with_add, without = timed(resnet), timed(resnet, models.WithoutAdd(plugins))
            print(f"- ResNet50 NHWC, {dtype}: {with_add:.0f} with add in the pass, {without:.0f} without", flush=True)
        print("\n| dtype | batch | width | depth | TensorRT | cuBLAS |\n" + "| --- " * 6 + "|")
        for config in (each for each in records.configs("fc").values() if each.timed):
            trial = Trial(lab, ours, Case(config))
            ours_us = latency(trial)
            with lab.gpu(alone=True):
                theirs_us = trial.builder.call(models.cublas, trial.source, trial.feeds[0])
            cells = [config.values[axis] for axis in ("dtype", "batch", "width", "depth")]
            print(f"| {' | '.join(map(str, cells))} | {ours_us:.1f} | {theirs_us:.1f} |", flush=True)


if __name__ == "__main__":
    main()
