"""Launches the DCNv2 kernels on boundary cases, for compute-sanitizer. Every tensor is an allocation of its exact size.

With the argument `short`, x is allocated too short, which shows that the sanitizer can fail. With the path of the
plugin's library, that launches them.
"""

import dataclasses
import itertools
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

from conformance.plugin.kernels import Device
from conformance.precision import PRECISIONS
from conformance.runtime import cuda
from plugins.dcnv2 import launch, tiling
from plugins.dcnv2.problem import Problem, Settings, workspace_bytes

# x, the weight, stride, padding, groups and deformable groups
LAYERS = [
    ((1, 8, 1, 1), (8, 3, 3, 8), 1, 1, 1, 1),  # one pixel
    ((3, 6, 7, 10), (9, 1, 3, 2), 2, 0, 3, 3),  # the general kernel
    ((2, 72, 9, 37), (134, 3, 3, 72), 1, 1, 1, 1),  # tiles, strips and steps all cut short
    ((1, 96, 5, 6), (132, 5, 5, 48), 2, 2, 2, 3),  # groups that end within a step
    ((1, 64, 6, 7), (32, 3, 3, 64), 1, 1, 1, 1),  # two shares, in a cluster
    ((1, 512, 20, 20), (512, 3, 3, 512), 1, 1, 1, 1),  # shares added by a second kernel
    ((1, 64, 127, 129), (64, 3, 3, 64), 1, 1, 1, 1),  # enough pixels for the wide tiles
]
OTHER_GPU = Device((8, 6), 84, 101376)


def allocate(array, missing=0):
    pointer = int(cuda.call("cuMemAlloc", max(array.nbytes - missing, 1)))
    cuda.call("cuMemcpyHtoD", pointer, array.ctypes.data, array.nbytes - missing)
    return pointer


def launch_in_library(library, problem, pointers, workspace, stream):
    from onnx import helper

    from conformance.runtime import host

    host.register_library(library)
    settings, filters = problem.settings, problem.weight[0]
    fields = {name: int(value) if isinstance(value, bool) else value for name, value in vars(settings).items()}
    plugin = host.attach(host.from_node(helper.make_node("DCNv2", [], [], plugin_namespace="", **fields)))
    slots, batch = problem.taps * settings.deformable_groups, problem.x[0]
    images = [problem.x, *((batch, channels, *problem.out) for channels in (2 * slots, slots, filters))]
    x, offset, mask, y = ((n, h, w, c) if settings.channels_last else (n, c, h, w) for n, c, h, w in images)
    inputs = [host.describe(problem.dtype, shape) for shape in (x, offset, mask, problem.weight, (filters,))]
    outputs = [host.describe(problem.dtype, y)]
    host.change_shapes(plugin, inputs, outputs)
    host.enqueue(plugin, 0, inputs, outputs, pointers[:5], pointers[5:], workspace, stream)


def main(short, library):
    stream, random, work = cuda.stream(), np.random.default_rng(0), []
    kinds = [("fp16", True), ("bf16", False), ("tf32", False), ("fp32", True)]
    for (x, weight, stride, pad, groups, dgroups), (dtype, nhwc) in itertools.product(
        LAYERS[: 1 if short else None], kinds
    ):
        settings = Settings((stride,) * 2, (pad,) * 2, (1, 1), groups, dgroups, True, True, nhwc, dtype == "tf32")
        problem = Problem(settings, PRECISIONS[dtype].storage, x, weight)
        tilings = {tiling.choose(problem, device) for device in (Device.current(), OTHER_GPU)}
        if (x, nhwc, Device.current().capability) == (LAYERS[2][0], True, (9, 0)):
            unit = tiling.unit_for(problem, Device.current())
            tilings |= {dataclasses.replace(each, bulk=True) for each in tiling.SHORTLIST if each.unit == unit}
        work += [(problem, each) for each in ([None] if library else tilings)]
    with ThreadPoolExecutor() as pool:
        architecture = Device.current().architecture
        list(pool.map(lambda pair: pair[1] and launch.fused(*pair).compile(architecture), work))
    for problem, chosen in work:
        slots = problem.pixels * problem.taps * problem.settings.deformable_groups
        offsets = random.choice([0, 0, 0.5, -0.5, 1, -1, 2.25, -7, 60000, -60000, np.inf, np.nan], 2 * slots)
        sizes = (
            np.prod(problem.x),
            0,
            slots,
            np.prod(problem.weight),
            problem.weight[0],
            problem.pixels * problem.weight[0],
        )
        arrays = [(random.normal(size=size) if size else offsets).astype(problem.dtype) for size in sizes]
        pointers = [allocate(array, 8 * (short and index == 0)) for index, array in enumerate(arrays)]
        workspace = allocate(np.zeros(workspace_bytes(problem, problem), np.uint8))
        cuda.call("cuCtxSynchronize")
        if library:
            launch_in_library(library, problem, pointers, workspace, stream)
        else:
            launch.launch(problem, pointers, workspace, stream, chosen)
        cuda.call("cuStreamSynchronize", stream)
    print(f"{len(work)} launches, {sum(bool(each and each.clustered) for _, each in work)} with clusters")


if __name__ == "__main__":
    main("short" in sys.argv, next((Path(each) for each in sys.argv if each.endswith(".so")), None))
