"""Chooses how the fused kernel divides a problem into tiles.

The choice depends only on the problem and the GPU, so that results are bitwise reproducible.
"""

import json
import math
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from pathlib import Path

from conformance.plugin.kernels import Defines, Device

from .problem import Problem, ceil_div

TUNED = Path(__file__).with_name("tuned.json")
"""The fastest tilings that benchmarks/tune_dcnv2.py measured, indexed by `key`."""

UNITS = ("fma", "mma", "wgmma", "split")
"""The instructions that can do the multiplication, in the order of the UNIT_* macros in multiply.cuh."""


@dataclass(frozen=True)
class Tiling:
    """A launch configuration of the fused kernel. A warpgroup is 128 threads, and a filter is an output channel."""

    unit: str
    """One of `UNITS`."""
    slabs: int
    """The number of slabs of 64 filters that one warpgroup computes."""
    pixels: int
    """The number of output pixels that one warpgroup computes."""
    across: int
    """The number of warpgroups in a block along the filter dimension."""
    along: int
    """The number of warpgroups in a block along the pixel dimension."""
    stages: int = 2
    """The number of filter tiles in flight in the copy pipeline."""
    blocks: int = 1
    """The number of blocks that must fit on one multiprocessor at the same time."""
    shares: int = 1
    """The split-K factor: the number of blocks that each compute a share of one sum. It fills the GPU at batch 1."""
    clustered: bool = False
    """Whether the shares are added within a thread block cluster instead of by a second kernel."""
    bulk: bool = False
    """Whether the filters are loaded by Hopper's copy engine (TMA). `wgmma` and `split` require that."""
    samplers: int = 0
    """The number of further warps that only sample (Hopper). With 0, the warpgroups that multiply sample too."""

    @property
    def tile(self) -> tuple[int, int]:
        """The number of filters and the number of pixels that one block computes."""
        return 64 * self.slabs * self.across, self.pixels * self.along

    @property
    def threads(self) -> int:
        """With samplers, one more warp copies the filters."""
        return 128 * self.across * self.along + (32 * (self.samplers + 1) if self.samplers else 0)

    @property
    def defines(self) -> Defines:
        """The macros that specialize fused.cu for this tiling."""
        # An asm statement cannot loop over its operands, so those of `wgmma` are written out here.
        sum_count = self.pixels // 2
        placeholders = ", ".join(f"%{index}" for index in range(sum_count))
        operands = ", ".join(f'"+f"(row[{index}])' for index in range(sum_count))
        a, b, c, d, e = (f"%{sum_count + index}" for index in range(5))
        factors = f"{{{a}, {b}, {c}, {d}}}, {e}" if self.unit == "split" else f"{a}, {b}"
        return (
            ("SLABS", self.slabs),
            ("PIXELS", self.pixels),
            ("ACROSS", self.across),
            ("ALONG", self.along),
            ("STAGES", self.stages),
            ("BLOCKS", self.blocks),
            ("CLUSTER", self.shares if self.clustered else 1),
            ("BULK", int(self.bulk)),
            ("SAMPLERS", self.samplers),
            ("UNIT", UNITS.index(self.unit)),
            ("SUM_NAMES", f'"{{{placeholders}}}, {factors}"'),
            ("SUM_OPERANDS(row)", operands),
        )

    def grid(self, problem: Problem) -> tuple[int, int, int]:
        """Return the launch grid: the pixel tiles, the filter tiles of all groups, and the shares."""
        tile_filters, tile_pixels = self.tile
        groups = problem.settings.groups
        filters_per_group = ceil_div(problem.weight[0], groups)
        return ceil_div(problem.pixels, tile_pixels), groups * ceil_div(filters_per_group, tile_filters), self.shares

    def shared_bytes(self, problem: Problem) -> int:
        """Return the dynamic shared memory of one block. This must follow the layout in fused.cu."""
        tile_filters, tile_pixels = self.tile
        # The header holds each pixel's position and each stage's two barriers.
        header = ceil_div(tile_pixels * 16 + 16 * self.stages, 1024) * 1024
        # The sampling table holds four weights and one index for each pixel, tap and deformable group.
        entry_bytes = 4 * problem.item_bytes + 4
        sampling_table = problem.taps * problem.settings.deformable_groups * tile_pixels * entry_bytes
        sample_tiles = (self.stages if self.samplers else 2) * (2 if self.unit == "split" else 1)
        main_loop = (self.stages * tile_filters + sample_tiles * tile_pixels) * 128 + sampling_table
        # After the main loop, the same memory holds the tile of fp32 sums.
        epilogue = tile_pixels * (tile_filters + 4) * 4
        return header + max(main_loop, epilogue)

    def fits(self, problem: Problem, device: Device) -> bool:
        """Return whether the workspace and the device's shared memory are large enough for this tiling."""
        return self.shares <= problem.most_shares and self.shared_bytes(problem) <= device.shared_bytes


SHORTLIST = [
    Tiling("wgmma", 2, 104, 2, 1, stages=4, samplers=7),
    Tiling("wgmma", 2, 56, 2, 1, stages=3, samplers=7),
    Tiling("wgmma", 2, 200, 1, 1, stages=3, samplers=11),
    Tiling("wgmma", 1, 80, 2, 1, blocks=2),
    Tiling("wgmma", 1, 128, 1, 1, stages=3, samplers=11),
    Tiling("wgmma", 1, 32, 1, 2, blocks=3),
    Tiling("split", 1, 104, 2, 1, stages=3, samplers=7),
    Tiling("split", 2, 56, 2, 1, stages=3, samplers=7),
    Tiling("split", 1, 128, 1, 1, stages=3, samplers=11),
    Tiling("split", 1, 32, 1, 2, blocks=2),
    Tiling("mma", 2, 32, 1, 2),
    Tiling("mma", 1, 32, 1, 1, blocks=2),
    Tiling("fma", 2, 104, 2, 1),
    Tiling("fma", 2, 32, 2, 1, blocks=2),
    Tiling("fma", 2, 80, 1, 1, blocks=2),
    Tiling("fma", 1, 64, 1, 1, blocks=2),
]
"""The candidates for a problem that was not measured."""


def unit_for(problem: Problem, device: Device) -> str:
    """Return which of `UNITS` does the multiplication for this problem on this device."""
    is_hopper = device.capability == (9, 0)
    if problem.dtype == "float32" and not problem.settings.tf32:
        return "split" if is_hopper else "fma"
    return "wgmma" if is_hopper else "mma"


def key(problem: Problem, device: Device) -> str:
    """Return the problem's key in tuned.json."""
    sizes = f"{problem.pixels} pixels, {problem.weight[0]} filters, {problem.steps} steps"
    gpu = f"{device.architecture} x{device.multiprocessors}"
    return f"{gpu}, {unit_for(problem, device)}{8 * problem.item_bytes}, {sizes}"


@lru_cache(1024)
def choose(problem: Problem, device: Device) -> Tiling | None:
    """Return the tuned tiling if there is one, or else the one estimated fastest.

    Return None if the fused kernel cannot run the problem, which leaves the general kernel.
    """
    small_enough = max(problem.pixels, math.prod(problem.x) // problem.x[1], math.prod(problem.weight)) < 2**30
    if not (problem.can_fuse and small_enough and device.capability >= (8, 0)):
        return None
    tuned = tuned_tilings().get(key(problem, device))
    if tuned and problem.settings.groups == 1 and tuned.fits(problem, device):
        return tuned
    unit = unit_for(problem, device)
    is_hopper = device.capability == (9, 0)
    candidates = [
        replace(listed, shares=shares, clustered=is_hopper and shares == 2, bulk=is_hopper)
        for listed in SHORTLIST
        if listed.unit == unit
        for shares in range(1, problem.most_shares + 1)
    ]
    fitting = [candidate for candidate in candidates if candidate.fits(problem, device)]
    return min(fitting, key=lambda candidate: estimate(candidate, problem, device), default=None)


def estimate(tiling: Tiling, problem: Problem, device: Device) -> float:
    """Return a rough estimate of the clock cycles that the busiest multiprocessor needs."""
    tile_filters, tile_pixels = tiling.tile
    multiply_cycles = tile_filters * tile_pixels / {"wgmma": 32, "mma": 16, "split": 10, "fma": 3}[tiling.unit]
    step_cycles = multiply_cycles + 8 * tile_pixels + 2 * tile_filters + 200
    block_cycles = step_cycles * (ceil_div(problem.steps, tiling.shares) + 2)
    waves = ceil_div(math.prod(tiling.grid(problem)), device.multiprocessors)
    reduction_cycles = 2000 + tiling.shares * problem.pixels * problem.weight[0] / 200 if tiling.shares > 1 else 0
    return waves * block_cycles + reduction_cycles


@cache
def tuned_tilings() -> dict[str, Tiling]:
    return {name: Tiling(*fields) for name, fields in json.loads(TUNED.read_text()).items()}
