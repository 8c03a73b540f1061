"""Runs an exported engine with TensorRT alone: `python run_engine.py FOLDER INPUTS.npz OUTPUTS.npz`."""

import importlib
import json
import sys
from pathlib import Path

import cupy
import numpy as np

folder, given, wanted = map(Path, sys.argv[1:])
deploy = json.loads((folder / "deploy.json").read_text())
trt = importlib.import_module(deploy["versions"]["edition"].replace("-", "_"))
logger = trt.Logger()
runtime = trt.Runtime(logger)
for library in deploy["libraries"]:
    runtime.get_plugin_registry().load_library(str(folder / library))
engine = runtime.deserialize_cuda_engine((folder / deploy["engine"]).read_bytes())
context = engine.create_execution_context()

arrays, tensors = np.load(given), {}
for port in deploy["inputs"]:
    tensors[port["name"]] = cupy.asarray(arrays[port["name"]], port["dtype"], order="C")
    assert context.set_input_shape(port["name"], tensors[port["name"]].shape), f"{port} has no such shape"
for port in deploy["outputs"]:
    tensors[port["name"]] = cupy.empty(tuple(context.get_tensor_shape(port["name"])), port["dtype"])
for name, tensor in tensors.items():
    context.set_tensor_address(name, tensor.data.ptr)
assert context.execute_async_v3(cupy.cuda.get_current_stream().ptr)

outputs = {port["name"]: tensors[port["name"]].get() for port in deploy["outputs"]}
assert not outputs.pop("/exceeded", 0), "this input needs a larger --max-length"
for port in deploy["outputs"]:
    if "count_of" in port:
        outputs[port["count_of"]] = outputs[port["count_of"]][tuple(map(slice, outputs.pop(port["name"])))]
np.savez(wanted, **outputs)
