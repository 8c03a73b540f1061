"""`conformance doctor`: what is installed, which checks can run here, and what would enable the rest."""

import argparse
import importlib.metadata
import importlib.util
from typing import Any

from conformance import paths
from conformance.checks.lab import Lab
from conformance.reference.store import PaddleStore

_PACKAGES = {
    "pytest": "pytest",
    "pytest-benchmark": "pytest_benchmark",
    "pytest-xdist": "xdist",
    "onnx": "onnx",
    "onnxruntime": "onnxruntime",
    "polygraphy": "polygraphy",
    "paddle2onnx": "paddle2onnx",
    "cuda-bindings": "cuda.bindings",
    "cuda-core": "cuda.core",
}


def add_commands(commands: Any) -> None:
    commands.add_parser("doctor", help="say which checks can run here").set_defaults(command=_doctor)


def _doctor(options: argparse.Namespace) -> int:
    lab = Lab(PaddleStore((), 0, 120), 120)
    try:
        machine, environment = lab.machine, lab.environment
    finally:
        lab.close()
    versions = {name: _version(name, module) for name, module in _PACKAGES.items()}

    def lacking(*names: str) -> str | None:
        return next((f"install {name}" for name in names if not versions[name]), None)

    no_gpu = machine.no_gpu and machine.no_gpu + (
        "" if machine.gpu else "; run on a host with an NVIDIA GPU, from a bundle if it has no Paddle"
    )
    how = "in-engine" if machine.takes_plugins else "hosted; tensorrt 10 or 11 would run them in-engine"
    abilities = {
        "references": None if environment["paddle"] else "install paddlepaddle, or pass --bundle",
        "convert": lacking("onnx", "onnxruntime"),
        "build": machine.no_build or lacking("onnx"),
        "accuracy": no_gpu,
        "serialization": no_gpu,
        "latency": no_gpu or lacking("pytest-benchmark"),
        "contract": machine.no_build,
        "contract_gpu": no_gpu,
        "paddle2onnx": lacking("paddle2onnx"),
        "plugin kernels": no_gpu or lacking("cuda-core"),
    }
    print("Installed")
    for name, version in {**environment, **versions, "cache": paths.cache("")}.items():
        print(f"  {name:<18}{version or 'none'}")
    print("Checks")
    for name, obstacle in abilities.items():
        print(f"  {name:<18}{f'cannot run: {obstacle}' if obstacle else 'can run'}")
    if not machine.no_build:
        print(f"Plugins are built {how}.")
    return 0


def _version(distribution: str, module: str) -> str | None:
    try:
        return importlib.metadata.version(distribution) if importlib.util.find_spec(module) else None
    except ImportError:
        return None
