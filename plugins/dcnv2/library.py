"""Compiles the plugin into a shared library that needs no Python. The C++ side is in `cpp/`.

The Python plugin compiles the fused kernel for each layer. The library holds it for each tiling that can be chosen,
and passes the layer's attributes at run time. In half precision, it holds a faster copy for the usual layer too.
"""

import dataclasses
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from cuda.pathfinder import find_nvidia_header_directory

from conformance.errors import BadInput
from conformance.runtime.compiled import toolchain

from .launch import DTYPES, HERE, kernel
from .tiling import SHORTLIST, UNITS, Tiling, tuned_tilings

ARCHITECTURES = {"sm_75": 7, "sm_80": 8, "sm_90a": 9, "sm_100": 10, "sm_120": 12}
"""Each serves all GPUs of its major compute capability."""
USUAL_LAYER = "p.kh = 3, p.kw = 3, p.groups = 1, p.dgroups = 1, __builtin_assume(p.c % 64 == 0)"
"""What most networks have. It must match `is_usual` in cpp/driver.h."""


class Cubin(NamedTuple):
    architecture: str
    dtype: str
    file: str
    tiling: Tiling | None = None
    is_usual: bool = False
    """Whether the fused kernel is compiled for `USUAL_LAYER` alone."""

    def compile(self) -> bytes:
        defines = (("LAYER", USUAL_LAYER if self.is_usual else ""), *self.tiling.defines) if self.tiling else ()
        return kernel(self.file, "", self.dtype, defines).compile(self.architecture)


def build(architectures: Sequence[str], progress: Callable[[str], None]) -> bytes:
    """Return the library, with kernels for these architectures, or else for all."""
    if unknown := sorted(set(architectures) - set(ARCHITECTURES)):
        raise BadInput(f"there is no architecture {unknown[0]}; choose from {', '.join(ARCHITECTURES)}")
    if obstacle := toolchain.obstacle():
        raise BadInput(obstacle)
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        files: dict[Cubin, Path] = {}
        for architecture in dict.fromkeys(architectures or ARCHITECTURES):
            wanted = list(dict.fromkeys(cubins(architecture)))
            progress(f"compiling {len(wanted)} kernels for {architecture}")
            for cubin, data in zip(wanted, pool.map(Cubin.compile, wanted), strict=True):
                files[cubin] = Path(folder, f"{len(files)}.cubin")
                files[cubin].write_bytes(data)
        tables = Path(folder, "tables.cpp")
        tables.write_text(tables_source(files))
        flags = [f"-I{HERE / 'cpp'}", f"-I{find_nvidia_header_directory('cudart')}", f"-Wa,-I{folder}"]
        return toolchain.compile_library([HERE / "cpp" / "plugin.cpp", tables], flags)


def cubins(architecture: str) -> Iterator[Cubin]:
    """Yield every kernel that a GPU of this architecture may launch."""
    is_hopper = architecture == "sm_90a"
    for dtype in DTYPES:
        yield Cubin(architecture, dtype, "general.cu")
        if architecture == "sm_75":
            continue
        yield Cubin(architecture, dtype, "transpose_reduce.cu")
        units = (["wgmma", "split"] if is_hopper else ["mma", "fma"])[: 2 if dtype == "float32" else 1]
        tilings = [
            dataclasses.replace(listed, shares=shares, clustered=shares == 2, bulk=is_hopper)
            for listed in SHORTLIST
            if listed.unit in units
            for shares in ((1, 2) if is_hopper else (1,))
        ]
        for key, tuned in tuned_tilings().items():
            is_for_this_gpu = re.match(rf"sm_{ARCHITECTURES[architecture]}\da? ", key)
            if is_for_this_gpu and f"{tuned.unit}{32 if dtype == 'float32' else 16}," in key:
                tilings.append(tuned if tuned.clustered else dataclasses.replace(tuned, shares=1))
        yield from (Cubin(architecture, dtype, "fused.cu", tiling) for tiling in tilings)
        if dtype != "float32":
            yield from (Cubin(architecture, dtype, "fused.cu", tiling, is_usual=True) for tiling in tilings)


def tables_source(files: dict[Cubin, Path]) -> str:
    """Return the C++ that defines the tables of tilings, and embeds each of the `files`."""
    shortlist = list(map(_braced, SHORTLIST))
    tuned = [f"{{{json.dumps(key)}, {_braced(tiling)}}}" for key, tiling in tuned_tilings().items()]
    lines = ['#include "driver.h"']
    entries = []
    for index, (cubin, file) in enumerate(files.items()):
        name = f"dcnv2_cubin{index}"
        lines.append(rf'asm(".pushsection .rodata\n.balign 16\n{name}:\n.incbin \"{file.name}\"\n.popsection");')
        lines.append(f'extern "C" __attribute__((visibility("hidden"))) unsigned char const {name}[];')
        tiling = f"specialization({_braced(cubin.tiling)})" if cubin.tiling else "{}"
        major = ARCHITECTURES[cubin.architecture]
        entries.append(f'{{{major}, {DTYPES[cubin.dtype]}, "{cubin.file}", {tiling}, {int(cubin.is_usual)}, {name}}}')
    lines.append("namespace dcnv2 {")
    for declaration, items in (("Tiling> const kShortlist", shortlist), ("Tuned> const kTuned", tuned)):
        lines.append(f"std::vector<{declaration} = {{{', '.join(items)}}};")
    lines += [f"std::vector<Cubin> const kCubins = {{{', '.join(entries)}}};", "}"]
    return "\n".join(lines) + "\n"


def _braced(tiling: Tiling) -> str:
    unit, *numbers = dataclasses.astuple(tiling)
    return f"{{{', '.join(str(int(number)) for number in (UNITS.index(unit), *numbers))}}}"
