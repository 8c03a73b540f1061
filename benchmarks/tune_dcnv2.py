"""Measures tilings of the fused DCNv2 kernel on this GPU, and records the fastest in plugins/dcnv2/tuned.json.

python -m benchmarks.tune_dcnv2 [--dtypes fp16 tf32 fp32] [--shape N C SIZE STRIDE]... [--most 24]
"""

import argparse
import dataclasses
import itertools
import json
import multiprocessing
from collections.abc import Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from benchmarks.shapes import SHAPES
from conformance.plugin.kernels import Device, Kernel
from conformance.precision import PRECISIONS
from conformance.runtime import cuda
from plugins.dcnv2 import launch, tiling
from plugins.dcnv2.problem import Problem, Settings, workspace_bytes
from plugins.dcnv2.tiling import Tiling

_MOST_ERROR = {"fp32": 1e-5, "tf32": 1e-3, "fp16": 5e-4, "bf16": 4e-3}


def candidates(problem: Problem, device: Device, most: int) -> Iterator[Tiling]:
    """For each arrangement of warpgroups, the tile sizes and splits that promise best."""
    unit, families = tiling.unit_for(problem, device), []
    hopper = device.capability == (9, 0)
    for slabs, across, along, blocks in itertools.product((1, 2, 4), (1, 2, 4), (1, 2, 4), (1, 2, 3, 4)):
        sized = (
            Tiling(unit, slabs, pixels, across, along, blocks=blocks, shares=shares, bulk=hopper)
            for pixels in range(16, 209, 8)
            for shares in range(1, problem.most_shares + 1)
        )
        usable = [each for each in sized if _is_usable(each, problem, device)]
        families.append(sorted(usable, key=lambda each: tiling.estimate(each, problem, device)))
    ranked = [
        (tiling.estimate(each, problem, device) * 1.08**rank, each) for f in families for rank, each in enumerate(f)
    ]
    for _, each in sorted(ranked, key=lambda pair: pair[0])[:most]:
        yield each
        if 1 < each.shares <= 8 and hopper:
            yield dataclasses.replace(each, clustered=True)


def _is_usable(each: Tiling, problem: Problem, device: Device) -> bool:
    threads = each.threads * each.blocks
    registers = each.slabs * each.pixels // 2 + -(-each.tile[1] * 8 // each.threads) * 20 + 24
    registers += 8 * each.slabs * (each.unit != "wgmma")
    fits = each.shared_bytes(problem) * each.blocks <= device.shared_bytes and each.tile[0] <= problem.weight[0]
    return fits and 256 <= threads <= 1024 and registers <= min(65536 // threads, 255)


def tune(shape: tuple[int, ...], dtype: str, most: int, pool: ProcessPoolExecutor) -> tuple[str, Tiling]:
    import torch

    from benchmarks.layers import Layer, channels_last, error

    layer, device = Layer.random(shape, dtype), Device.current()
    exact = channels_last(layer.exact())
    tensors = [channels_last(each) for each in (layer.x, layer.offset, layer.mask, layer.weight)]
    settings = Settings((layer.stride,) * 2, (1, 1), (1, 1), 1, 1, True, False, True, dtype == "tf32")
    problem = Problem(settings, PRECISIONS[dtype].storage, tuple(layer.x.shape), tuple(tensors[3].shape))
    output = torch.empty_like(exact, dtype=layer.x.dtype)
    workspace = torch.empty(workspace_bytes(problem, problem), dtype=torch.uint8, device="cuda")
    pointers = [*(each.data_ptr() for each in tensors), 0, output.data_ptr()]

    times: dict[Tiling, float] = {}

    def measure(tilings: Iterable[Tiling]) -> list[Tiling]:
        """All that were measured so far, fastest first."""
        fresh = [each for each in dict.fromkeys(tilings) if each not in times and each.fits(problem, device)]
        kernels = dict.fromkeys(launch.fused(problem, each) for each in fresh)
        list(pool.map(Kernel.compile, kernels, itertools.repeat(device.architecture)))
        for each in fresh:
            run = partial(launch.launch, problem, pointers, workspace.data_ptr(), cuda.stream(), each)
            output.fill_(float("nan"))
            run()
            if not error(output, exact) < _MOST_ERROR[dtype]:
                raise SystemExit(f"{each} is wrong on {shape}: its error is {error(output, exact)}")
            times[each] = cuda.Graph(run, 10).microseconds(5)
        return sorted(times, key=times.__getitem__)

    options = [*filter(None, [tiling.choose(problem, device)]), *candidates(problem, device, most)]
    best = measure(dataclasses.replace(each, stages=n) for each in measure(options)[:4] for n in (2, 3, 4))
    print(f"{dtype} {shape}: {times[options[0]]:.1f} µs before, {len(times)} tilings tried")
    for each in best[:4]:
        print(f"  {times[each]:7.1f} µs  {dataclasses.astuple(each)}", flush=True)
    return tiling.key(problem, device), best[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", choices=PRECISIONS, default=["fp16", "tf32", "fp32"])
    parser.add_argument("--shape", nargs=4, type=int, action="append", metavar=("N", "C", "SIZE", "STRIDE"))
    parser.add_argument("--most", type=int, default=24, help="tile sizes to try for each shape")
    options = parser.parse_args()
    table = json.loads(tiling.TUNED.read_text())
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        # The first two shapes are one problem to the kernel.
        for dtype, shape in itertools.product(options.dtypes, options.shape or SHAPES[1:]):
            key, best = tune(tuple(shape), dtype, options.most, pool)
            table[key] = dataclasses.astuple(best)
            lines = [f"  {json.dumps(name)}: {json.dumps(fields)}" for name, fields in sorted(table.items())]
            tiling.TUNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
