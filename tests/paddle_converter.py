"""Stands in for `paddle.tensorrt`, which no CPU wheel has. It runs in the interpreter under test, from Python 3.8 on.

Paddle itself loads the model, collects its shapes, creates the engine op and saves the result. Only the engine is not
real: its file records what TensorRT would have been asked for.
"""

import enum
import json
import sys
import types
from pathlib import Path

import paddle
from paddle.base import core

PrecisionMode = enum.Enum("PrecisionMode", "FP32 FP16 BF16")


class Input:
    def __init__(self, warmup_data):
        self.warmup_data = warmup_data


class TensorRTConfig:
    def __init__(self, inputs, min_subgraph_size, precision_mode, save_model_dir):
        self.inputs = inputs
        self.precision_mode = precision_mode
        self.save_model_dir = save_model_dir


class TensorRTConfigManager:
    """Keeps the first configuration of the process, as early versions of Paddle's do."""

    instance = None

    def __new__(cls, trt_config=None):
        if cls.instance is None:
            cls.instance = super().__new__(cls)
            cls.instance.trt_config = trt_config
        return cls.instance


def convert(model_path, config):
    with paddle.pir_utils.IrGuard():
        executor = paddle.static.Executor(paddle.CPUPlace())
        program, names, outputs = paddle.static.load_inference_model(model_path, executor)
        asked = {"ranges": collect_ranges(program, names, config), "precision": precision_seen_by_converters(config)}
        plan = Path("~/.pp_trt_cache/engine_0.trt").expanduser()
        plan.parent.mkdir()
        plan.write_text(json.dumps(asked))

        converted = paddle.static.Program()
        with paddle.static.program_guard(converted):
            inputs = [paddle.static.data(name, each.shape, each.dtype) for name, each in feeds_of(program).items()]
            results = engine_op(plan, inputs, outputs)
            paddle.static.save_inference_model(config.save_model_dir, inputs, results, executor, program=converted)
    return converted


def engine_op(plan, inputs, like):
    """Append a real engine op, whose results have the shapes and dtypes of `like`."""
    parameters = paddle.base.libpaddle.TRTEngineParams()
    parameters.engine_serialized_data = str(plan)
    input_names = [f"input{index}" for index in range(len(inputs))]
    output_names = [f"output{index}" for index in range(len(like))]
    shapes, dtypes = [each.shape for each in like], [each.dtype for each in like]
    return paddle._C_ops.tensorrt_engine(inputs, parameters, input_names, output_names, shapes, dtypes, "")


def precision_seen_by_converters(config):
    return TensorRTConfigManager(config).trt_config.precision_mode.name


def feeds_of(program):
    return {op.attrs()["name"]: op.result(0) for op in program.global_block().ops if op.name() == "pd_op.data"}


def collect_ranges(program, names, config):
    """Run the warm-up data, and return the smallest, optimal and largest shape that Paddle finds for each input."""
    place, scope = paddle.CPUPlace(), paddle.static.global_scope()
    executor = paddle.static.Executor(place)
    paddle.set_flags({"FLAGS_enable_collect_shape": True})
    for run in range(len(config.inputs[0].warmup_data)):
        feeds = {name: config.inputs[index].warmup_data[run] for index, name in enumerate(names)}
        executor.run(program, feed=feeds)
    ran = executor._executor_cache.get_pir_program_and_executor(
        program, feeds, None, "feed", "fetch", place, scope, None
    )
    paddle.set_flags({"FLAGS_enable_collect_shape": False})
    modes = core.ShapeMode.kMIN, core.ShapeMode.kOPT, core.ShapeMode.kMAX
    ranges = {
        name: [core.get_value_shape_range_info(value, False, mode) for mode in modes]
        for name, value in feeds_of(ran[0]).items()
    }
    core.clear_shape_info()
    return ranges


def install():
    module = types.ModuleType("paddle.tensorrt")
    vars(module).update({name: value for name, value in globals().items() if not name.startswith("_")})
    for name in ("paddle.tensorrt", "paddle.tensorrt.export", "paddle.tensorrt.util"):
        sys.modules[name] = module
    paddle.device.cuda.get_device_capability = lambda: (9, 0)
