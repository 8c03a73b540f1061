"""Finds a C++ compiler and TensorRT's headers, and compiles shared libraries with them."""

import hashlib
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from conformance.errors import BadInput, NotRun
from conformance.system import outputs, paths

VARIABLE = "TENSORRT_INCLUDE"
_USUAL_FOLDERS = ("/usr/local/include", "/usr/include/x86_64-linux-gnu", "/usr/include")
_MAIN_HEADER = "NvInferRuntime.h"
_CUDA_HEADER = """
#pragma once
typedef struct CUstream_st* cudaStream_t;
typedef struct CUevent_st* cudaEvent_t;
"""
"""TensorRT's headers include CUDA's only for these two types. Declaring them here spares users the CUDA toolkit."""


def compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(command[0]):
        raise NotRun(f"there is no C++ compiler ({command[0]}): install g++ or clang, or set CXX")
    return command


def headers() -> Path:
    """Return the folder of TensorRT's headers."""
    if named := os.environ.get(VARIABLE):
        for folder in (Path(named), Path(named, "include")):
            if (folder / _MAIN_HEADER).is_file():
                return folder.absolute()
        raise BadInput(f"{VARIABLE} is {named}, which holds no {_MAIN_HEADER}")
    for folder in map(Path, _USUAL_FOLDERS):
        if (folder / _MAIN_HEADER).is_file():
            return folder
    raise NotRun(
        f"TensorRT's headers are not installed: set {VARIABLE} to the include folder of your TensorRT, "
        "or of a clone of https://github.com/NVIDIA/TensorRT at your version's tag"
    )


def obstacle() -> str | None:
    """Return what is missing to compile against TensorRT and how to get it, or None."""
    missing = []
    for find in (compiler, headers):
        try:
            find()
        except (NotRun, BadInput) as lack:
            missing.append(str(lack))
    return "; ".join(missing) or None


def compile_library(sources: Sequence[Path], flags: Sequence[str] = ()) -> bytes:
    """Return a shared library that exports only what its sources mark as visible."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "cuda_runtime_api.h").write_text(_CUDA_HEADER)
        output = Path(folder, "library.so")
        options = [
            "-std=c++17",
            "-O2",
            "-shared",
            "-fPIC",
            "-fvisibility=hidden",
            "-w",
            f"-I{folder}",
            f"-I{headers()}",
        ]
        command = [*compiler(), *options, *map(str, sources), *flags, "-ldl", "-o", str(output)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            first = re.search(r"^.*error.*$", done.stderr, re.MULTILINE)
            cause = first[0] if first else done.stderr.strip()[-300:]
            raise BadInput(f"{sources[0].name} does not compile with the headers in {headers()}: {cause}")
        return output.read_bytes()


def host_library() -> Path:
    """Return the host. It is compiled once for each version of its source, of the headers and of the compiler."""
    here = Path(__file__).parent
    files = [*sorted(here.glob("*.h")), here / "host.cpp", *sorted(headers().glob("NvInfer*.h"))]
    key = hashlib.sha256(b"".join(map(Path.read_bytes, files)) + repr(compiler()).encode()).hexdigest()[:16]
    path = paths.cache("hosts") / f"{key}.so"
    if not path.is_file():
        outputs.write_to_cache(path, compile_library([here / "host.cpp"]))
    return path
