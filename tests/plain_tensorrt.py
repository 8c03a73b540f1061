"""Builds or runs an engine as a user would, with TensorRT's defaults and nothing of the suite.

python plain_tensorrt.py build MODEL.onnx MODEL.engine [FORMAT [MIN,OPT,MAX ...]]   with each profile's batches
python plain_tensorrt.py run MODEL.engine INPUT.npy OUTPUT.npy
"""

import importlib.util
import sys
from pathlib import Path

import numpy as np
from cuda.bindings import driver

trt = importlib.import_module("tensorrt" if importlib.util.find_spec("tensorrt") else "tensorrt_rtx")
LOG = trt.Logger(trt.Logger.ERROR)


def build(source, engine, layout="LINEAR", *profiles):
    builder = trt.Builder(LOG)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser = trt.OnnxParser(network, LOG)
    assert parser.parse(Path(source).read_bytes())
    x = network.get_input(0)
    if layout != "LINEAR":
        x.allowed_formats = 1 << int(getattr(trt.TensorFormat, layout))
    for batches in profiles or ["1,1,2"]:
        profile = builder.create_optimization_profile()
        profile.set_shape(x.name, *([int(batch), *tuple(x.shape)[1:]] for batch in batches.split(",")))
        config.add_optimization_profile(profile)
    Path(engine).write_bytes(builder.build_serialized_network(network, config))


def run(plan, given, result):
    driver.cuInit(0)
    driver.cuCtxSetCurrent(driver.cuDevicePrimaryCtxRetain(0)[1])
    runtime = trt.Runtime(LOG)
    engine = runtime.deserialize_cuda_engine(Path(plan).read_bytes())
    context, x = engine.create_execution_context(), np.load(given)
    names = [engine.get_tensor_name(index) for index in range(2)]
    context.set_input_shape(names[0], x.shape)
    y = np.empty(tuple(context.get_tensor_shape(names[1])), x.dtype)
    pointers = [driver.cuMemAlloc(array.nbytes)[1] for array in (x, y)]
    driver.cuMemcpyHtoD(pointers[0], x.ctypes.data, x.nbytes)
    for name, pointer in zip(names, pointers, strict=True):
        context.set_tensor_address(name, int(pointer))
    assert context.execute_async_v3(0)
    driver.cuMemcpyDtoH(y.ctypes.data, pointers[1], y.nbytes)
    np.save(result, y)


assert not any(name.startswith("conformance") for name in sys.modules)
{"build": build, "run": run}[sys.argv[1]](*sys.argv[2:])
