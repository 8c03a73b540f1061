"""How the fused kernel cuts up a problem. The choice depends only on the problem and the GPU, so bits repeat."""

import json
import math
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from conformance.plugin.kernels import Defines, Device

from .problem import Problem

TUNED = Path(__file__).with_name("tuned.json")
"""The fastest tilings that benchmarks/tune_dcnv2.py measured, by `key`."""

UNITS = ("fma", "mma", "wgmma")


@dataclass(frozen=True)
class Tiling:
    unit: str
    slabs: int
    """A warpgroup takes this many times 64 filters,"""
    pixels: int
    """and this many pixels."""
    across: int
    """A block has this many warpgroups across the filters,"""
    along: int
    """and this many along the pixels."""
    stages: int = 2
    """Tiles of filters in flight."""
    blocks: int = 1
    """Blocks that must fit on a multiprocessor together."""
    shares: int = 1
    """Blocks among which each sum is split, which fills the GPU at batch 1."""
    clustered: bool = False
    """Whether the shares are added within a cluster of blocks, and not by a second kernel."""
    bulk: bool = False
    """Whether Hopper's copy engine brings in the filters. `wgmma` needs it to."""

    @property
    def tile(self) -> tuple[int, int]:
        """Filters and pixels."""
        return 64 * self.slabs * self.across, self.pixels * self.along

    @property
    def threads(self) -> int:
        return 128 * self.across * self.along

    @property
    def defines(self) -> Defines:
        numbers = {
            name.upper(): getattr(self, name) for name in ("slabs", "pixels", "across", "along", "stages", "blocks")
        }
        numbers.update(CLUSTER=self.shares if self.clustered else 1, BULK=int(self.bulk))
        count = self.pixels // 2
        names = ", ".join(f"%{index}" for index in range(count))
        operands = ", ".join(f'"+f"(sums[slab][{index}])' for index in range(count))
        spelled = {"SUM_NAMES": f'"{{{names}}}, %{count}, %{count + 1}"', "SUM_OPERANDS": operands}
        return tuple({**numbers, "UNIT": UNITS.index(self.unit), **spelled}.items())

    def grid(self, problem: Problem) -> tuple[int, int, int]:
        (filters, pixels), groups = self.tile, problem.settings.groups
        return -(-problem.pixels // pixels), groups * -(-problem.weight[0] // groups // filters), self.shares

    def shared_bytes(self, problem: Problem) -> int:
        filters, pixels = self.tile
        table = problem.taps * problem.settings.deformable_groups * pixels * 20
        looping = (self.stages * filters + 2 * pixels) * 128 + table
        return -(-(pixels * 16 + 8 * self.stages) // 1024) * 1024 + max(looping, pixels * (filters + 4) * 4)

    def fits(self, problem: Problem, device: Device) -> bool:
        return self.shares <= problem.most_shares and self.shared_bytes(problem) <= device.shared_bytes


# For problems that were not measured: slabs, pixels, across, along, stages, blocks.
SHORTLIST = {
    "wgmma": [(1, 104, 4, 1, 3, 1), (2, 56, 2, 1, 2, 2), (1, 80, 2, 1, 2, 2), (1, 32, 1, 2, 2, 3)],
    "mma": [(2, 32, 1, 2, 2, 1), (1, 32, 1, 1, 2, 2)],
    "fma": [(2, 104, 2, 1, 2, 1), (2, 32, 2, 1, 2, 2), (2, 80, 1, 1, 2, 2), (1, 64, 1, 1, 2, 2)],
}


def unit_for(problem: Problem, device: Device) -> str:
    if problem.dtype == "float32" and not problem.settings.tf32:
        return "fma"
    return "wgmma" if device.capability == (9, 0) else "mma"


def key(problem: Problem, device: Device) -> str:
    sizes = f"{problem.pixels} pixels, {problem.weight[0]} filters, {problem.steps} steps"
    where = f"{device.architecture} x{device.multiprocessors}"
    return f"{where}, {unit_for(problem, device)}{8 * problem.item_bytes}, {sizes}"


@lru_cache(1024)
def choose(problem: Problem, device: Device) -> Tiling | None:
    """None where only the general kernel applies."""
    small_enough = max(problem.pixels, math.prod(problem.x) // problem.x[1], math.prod(problem.weight)) < 2**30
    if not (problem.can_fuse and small_enough and device.capability >= (8, 0)):
        return None
    measured = _tuned().get(key(problem, device))
    if measured and problem.settings.groups == 1 and measured.fits(problem, device):
        return measured
    unit = unit_for(problem, device)
    hopper = device.capability == (9, 0)
    options = [
        Tiling(unit, *each, shares=shares, clustered=hopper and shares == 2, bulk=hopper)
        for each in SHORTLIST[unit]
        for shares in range(1, problem.most_shares + 1)
    ]
    fitting = [each for each in options if each.fits(problem, device)]
    return min(fitting, key=lambda each: estimate(each, problem, device), default=None)


def estimate(tiling: Tiling, problem: Problem, device: Device) -> float:
    """Roughly, the clock cycles on the busiest multiprocessor."""
    filters, pixels = tiling.tile
    product = filters * pixels / {"wgmma": 32, "mma": 16, "fma": 3}[tiling.unit]
    step = product + 8 * pixels + 2 * filters + 200
    rounds = -(-math.prod(tiling.grid(problem)) // device.multiprocessors)
    adding = 2000 + tiling.shares * problem.pixels * problem.weight[0] / 200 if tiling.shares > 1 else 0
    return rounds * (step * (-(-problem.steps // tiling.shares) + 2)) + adding


@cache
def _tuned() -> dict[str, Tiling]:
    return {name: Tiling(*fields) for name, fields in json.loads(TUNED.read_text()).items()}
