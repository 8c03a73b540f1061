"""Times a check of a bundle in fp16, beside building, loading and running its engine once. It needs a GPU.

    python -m benchmarks.gpu_check BUNDLE

Both are new processes, and the figures are the medians of three runs by the clock.
"""

import importlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np


def by_hand(export: Path) -> None:
    from cuda.bindings import driver

    deploy = json.loads((export / "deploy.json").read_text())
    trt = importlib.import_module(deploy["versions"]["edition"].replace("-", "_"))
    logger = trt.Logger()
    builder, runtime = trt.Builder(logger), trt.Runtime(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser, profile = trt.OnnxParser(network, logger), builder.create_optimization_profile()
    assert parser.parse_from_file(str(export / deploy["onnx"]))
    for port in deploy["inputs"]:
        profile.set_shape(port["name"], port["min"], port["opt"], port["max"])
    config.add_optimization_profile(profile)
    engine = runtime.deserialize_cuda_engine(builder.build_serialized_network(network, config))
    context = engine.create_execution_context()
    for port in deploy["inputs"]:
        context.set_input_shape(port["name"], port["opt"])
    for port in deploy["inputs"] + deploy["outputs"]:
        size = np.empty(tuple(context.get_tensor_shape(port["name"])), port["dtype"]).nbytes
        context.set_tensor_address(port["name"], int(driver.cuMemAlloc(size)[1]))
    assert context.execute_async_v3(0)
    driver.cuCtxSynchronize()


def seconds(*words: str) -> float:
    start = time.monotonic()
    subprocess.run([sys.executable, "-m", *words], check=True, stdout=subprocess.DEVNULL)
    return time.monotonic() - start


def main(bundle: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:
        check = "conformance", "check", str(bundle), "--dtype=fp16", f"--results={folder}/results.jsonl"
        seconds(*check, f"--export={folder}/export", "--checks=convert")
        runs = [(seconds("benchmarks.gpu_check", f"{folder}/export"), seconds(*check)) for _ in range(3)]
    least, checked = map(statistics.median, zip(*runs, strict=True))
    print(f"by hand {least:.1f} s, `check` {checked:.1f} s: {checked / least:.2f} times as long")


if __name__ == "__main__":
    (by_hand if Path(sys.argv[1]).is_dir() else main)(Path(sys.argv[1]))
