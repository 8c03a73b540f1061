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
from plugins.dcnv2.problem import Problem, Settings, ceil_div, workspace_bytes
from plugins.dcnv2.tiling import Tiling

_MAX_ERROR = {"fp32": 1e-5, "tf32": 1e-3, "fp16": 5e-4, "bf16": 4e-3}


def candidates(problem: Problem, device: Device, most: int) -> Iterator[Tiling]:
    """Yield the `most` tilings with the best estimates, drawn from many arrangements of warpgroups.

    On Hopper, a tiling with a split sum is followed by its clustered variant.
    """
    unit = tiling.unit_for(problem, device)
    is_hopper = device.capability == (9, 0)
    scored = []
    sampler_counts = (0, 3, 7, 11, 15) if is_hopper else (0,)
    arrangements = itertools.product((1, 2, 4), (1, 2, 4), (1, 2, 4), (1, 2, 3, 4), sampler_counts)
    for slabs, across, along, blocks, samplers in arrangements:
        stages = 3 if samplers else 2
        family = (
            Tiling(unit, slabs, pixels, across, along, stages, blocks, shares, bulk=is_hopper, samplers=samplers)
            for pixels in range(16, 209, 8)
            for shares in range(1, problem.most_shares + 1)
        )
        usable = [candidate for candidate in family if _is_usable(candidate, problem, device)]
        usable.sort(key=lambda candidate: tiling.estimate(candidate, problem, device))
        # The penalty on a family's later members keeps one arrangement from taking every place.
        for rank, candidate in enumerate(usable):
            scored.append((tiling.estimate(candidate, problem, device) * 1.08**rank, candidate))
    for _, candidate in sorted(scored, key=lambda pair: pair[0])[:most]:
        yield candidate
        if 1 < candidate.shares <= 8 and is_hopper:
            yield dataclasses.replace(candidate, clustered=True)


def _is_usable(candidate: Tiling, problem: Problem, device: Device) -> bool:
    """Return whether the tiling's blocks fit on one multiprocessor, going by an estimate of their registers."""
    tile_filters, tile_pixels = candidate.tile
    threads = candidate.threads * candidate.blocks
    fits_shared_memory = candidate.shared_bytes(problem) * candidate.blocks <= device.shared_bytes
    if not (fits_shared_memory and tile_filters <= problem.weight[0] and 256 <= threads <= 1024):
        return False
    available = 65536 // threads // 8 * 8
    step_registers = candidate.pixels // 2 + 32 if candidate.unit == "split" else 0
    sum_registers = candidate.slabs * candidate.pixels // 2 + step_registers
    if candidate.samplers:  # block.cuh says how the registers are shared out
        multiplying = 128 * candidate.across * candidate.along
        taken = ceil_div(sum_registers + 26, 8) * 8 * multiplying
        left = (available * candidate.threads - taken) // (candidate.threads - multiplying)
        return candidate.pixels // 2 + 26 <= available and sum_registers <= 224 and 72 <= left <= 232
    corner_registers = ceil_div(tile_pixels * 8, candidate.threads) * 20
    operand_registers = 0 if candidate.bulk else 8 * candidate.slabs
    return sum_registers + corner_registers + operand_registers + 24 <= min(available, 255)


def tune(shape: tuple[int, ...], dtype: str, most: int, pool: ProcessPoolExecutor) -> tuple[str, Tiling]:
    """Time the candidate tilings for one layer. Return its key in tuned.json and the fastest tiling."""
    import torch

    from benchmarks.layers import Layer, channels_last, error

    layer = Layer.random(shape, dtype)
    device = Device.current()
    exact = channels_last(layer.exact())
    tensors = [channels_last(tensor) for tensor in (layer.x, layer.offset, layer.mask, layer.weight)]
    settings = Settings((layer.stride,) * 2, (1, 1), (1, 1), 1, 1, True, False, True, dtype == "tf32")
    problem = Problem(settings, PRECISIONS[dtype].storage, tuple(layer.x.shape), tuple(tensors[3].shape))
    output = torch.empty_like(exact, dtype=layer.x.dtype)
    workspace = torch.empty(workspace_bytes(problem, problem), dtype=torch.uint8, device="cuda")
    pointers = [*(tensor.data_ptr() for tensor in tensors), 0, output.data_ptr()]

    times: dict[Tiling, float] = {}

    def measure(tilings: Iterable[Tiling]) -> list[Tiling]:
        """Check and time the tilings that are new. Return all that have been timed so far, fastest first."""
        untimed = [
            candidate
            for candidate in dict.fromkeys(tilings)
            if candidate not in times and candidate.fits(problem, device)
        ]
        kernels = dict.fromkeys(launch.fused(problem, candidate) for candidate in untimed)
        list(pool.map(Kernel.compile, kernels, itertools.repeat(device.architecture)))
        for candidate in untimed:
            run = partial(launch.launch, problem, pointers, workspace.data_ptr(), cuda.stream(), candidate)
            output.fill_(float("nan"))
            run()
            if not error(output, exact) < _MAX_ERROR[dtype]:
                raise SystemExit(f"{candidate} is wrong on {shape}: its error is {error(output, exact)}")
            times[candidate] = cuda.Graph(run, 10).microseconds(5)
        return sorted(times, key=times.__getitem__)

    options = [*filter(None, [tiling.choose(problem, device)]), *candidates(problem, device, most)]
    finalists = measure(options)[:4]
    best = measure(dataclasses.replace(finalist, stages=stages) for finalist in finalists for stages in (2, 3, 4))
    print(f"{dtype} {shape}: {times[options[0]]:.1f} µs before, {len(times)} tilings tried")
    for candidate in best[:4]:
        print(f"  {times[candidate]:7.1f} µs  {dataclasses.astuple(candidate)}", flush=True)
    return tiling.key(problem, device), best[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", choices=PRECISIONS, default=["fp16", "tf32", "fp32"])
    parser.add_argument("--shape", nargs=4, type=int, action="append", metavar=("N", "C", "SIZE", "STRIDE"))
    parser.add_argument("--most", type=int, default=24, help="tile sizes to try for each shape")
    options = parser.parse_args()
    table = json.loads(tiling.TUNED.read_text())
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        # The first shape is skipped, because it has the same key in tuned.json as the second.
        for dtype, shape in itertools.product(options.dtypes, options.shape or SHAPES[1:]):
            key, best = tune(tuple(shape), dtype, options.most, pool)
            table[key] = dataclasses.astuple(best)
            lines = [f"  {json.dumps(name)}: {json.dumps(fields)}" for name, fields in sorted(table.items())]
            tiling.TUNED.write_text("{\n" + ",\n".join(lines) + "\n}\n")


if __name__ == "__main__":
    main()
