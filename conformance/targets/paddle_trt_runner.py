"""The `paddle-trt` target's half in the user's interpreter. It needs only Paddle, NumPy and Python 3.8."""

from __future__ import annotations

import json
import os
import shutil
import sys
from pathlib import Path
from typing import Any

_NOT_COMPUTED = {"feed", "fetch", "data", "full", "full_int_array", "tensorrt_engine"}
_ENGINES_2 = "trt_serialized_*"
_loaded: dict[str, Any] = {}


class Refusal(Exception):
    """With the kind of verdict and its words."""


def is_legacy() -> bool:
    import paddle

    return paddle.__version__.startswith("2.")


def about() -> dict[str, Any]:
    import paddle

    tensorrt, lack = paddle.inference.get_trt_compile_version(), None
    if not (paddle.is_compiled_with_cuda() and any(tensorrt)):
        lack = f"Paddle {paddle.__version__} in --paddle-python was built without TensorRT: install paddlepaddle-gpu"
    elif not paddle.device.cuda.device_count():
        lack = f"no GPU: Paddle {paddle.__version__} in --paddle-python sees none"
    return {"version": paddle.__version__, "lack": lack}


def count(kinds: list[str]) -> dict[str, Any]:
    return {"engine_ops": kinds.count("tensorrt_engine"), "fallbacks": [k for k in kinds if k not in _NOT_COMPUTED]}


def ops_after(name: str, config: Any, folder: str) -> list[str]:
    """2.x: make the predictor, and read the program as that pass left it. Paddle dumps it into the cache folder."""
    import paddle

    config.switch_ir_debug(True)
    config.set_optim_cache_dir(folder)
    before = set(Path(folder).iterdir())
    paddle.inference.create_predictor(config)
    program = paddle.base.proto.framework_pb2.ProgramDesc.FromString(Path(folder, f"{name}.pdmodel").read_bytes())
    for dump in set(Path(folder).iterdir()) - before - set(Path(folder).glob(_ENGINES_2)):
        dump.unlink()
    return [op.type for op in program.blocks[0].ops]


def configure(folder: str, name: str = "model") -> Any:
    import paddle

    program = Path(folder, "legacy.pdmodel" if is_legacy() else f"{name}.json")
    if not program.is_file():
        raise Refusal("unsupported", f"the model has no form that Paddle {paddle.__version__} reads")
    parameters = program.with_suffix(".pdiparams")  # the predictor refuses an empty file
    config = paddle.inference.Config(str(program), str(parameters) if parameters.stat().st_size else "")
    config.disable_glog_info()
    return config


def with_tensorrt(folder: str) -> Any:
    """2.x: the configuration that builds the engines, or loads those that the folder holds."""
    from paddle.inference import PrecisionType

    precision = Path(folder, "precision.txt").read_text()
    if precision == "bf16":
        raise Refusal("unsupported", "Paddle 2.x has no TensorRT engines in bf16")
    config = configure(folder)
    config.enable_use_gpu(256, 0)
    mode = PrecisionType.Half if precision == "fp16" else PrecisionType.Float32
    config.enable_tensorrt_engine(min_subgraph_size=0, precision_mode=mode, use_static=True, use_calib_mode=False)
    config.set_optim_cache_dir(folder)
    config.enable_tuned_tensorrt_dynamic_shape(str(Path(folder, "shapes.pbtxt")), False)
    return config


def predict(predictor: Any, feeds: dict[str, Any]) -> list[Any]:
    for name in predictor.get_input_names():
        predictor.get_input_handle(name).copy_from_cpu(feeds[name])
    predictor.run()
    return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]


def zeros(inputs: dict[str, Any], at: int) -> dict[str, Any]:
    import numpy as np

    return {name: np.zeros(shapes[at], dtype) for name, (dtype, shapes) in inputs.items()}


def collect_shapes(folder: str, inputs: dict[str, Any]) -> list[str]:
    """2.x: an engine that starts after an op that fell back needs the shapes of inner tensors too.

    It runs on the CPU, and returns the outputs' dtypes.
    """
    import paddle

    config = configure(folder)
    config.collect_shape_range_info(str(Path(folder, "shapes.pbtxt")))
    predictor = paddle.inference.create_predictor(config)
    outputs = [predict(predictor, zeros(inputs, at)) for at in (0, 2, 1, 1)]  # the most frequent counts as optimal
    del predictor  # writes the file
    return [each.dtype.name for each in outputs[-1]]


def build(folder: str, inputs: dict[str, Any], precision: str) -> dict[str, Any]:
    import paddle

    Path(folder, "precision.txt").write_text(precision)
    if is_legacy():
        outputs = collect_shapes(folder, inputs)
        kinds = ops_after("tensorrt_subgraph_pass", with_tensorrt(folder), folder)
        return {**count(kinds), "outputs": outputs, "engines": [each.name for each in Path(folder).glob(_ENGINES_2)]}

    from paddle.tensorrt.export import Input, PrecisionMode, TensorRTConfig, convert

    described = [
        Input(
            min_input_shape=tuple(low),
            optim_input_shape=tuple(best),
            max_input_shape=tuple(high),
            input_data_type=dtype,
            input_range=None if "float" in dtype else (0, 0),
            name=name,
        )
        for name, (dtype, (low, best, high)) in inputs.items()
    ]
    mode = {"fp16": PrecisionMode.FP16, "bf16": PrecisionMode.BF16}.get(precision, PrecisionMode.FP32)
    settings = TensorRTConfig(
        inputs=described, min_subgraph_size=1, precision_mode=mode, save_model_dir=f"{folder}/trt"
    )
    with paddle.static.scope_guard(paddle.static.Scope()):
        ops = convert(f"{folder}/model", settings).global_block().ops
    # The saved model holds only the paths of its engines, in a cache where the next model may overwrite them.
    paths = [op.attrs()["engine_serialized_data"] for op in ops if op.name() == "pd_op.tensorrt_engine"]
    moved = {path: f"engine{index}.trt" for index, path in enumerate(paths)}
    for path, name in moved.items():
        shutil.copy(path, Path(folder, name))
    Path(folder, "engines.json").write_text(json.dumps(moved))
    kinds = [op.name().partition(".")[2] for op in ops if not op.name().startswith("builtin.")]
    outputs = [op.operand_source(0).dtype.name.lower() for op in ops if op.name() == "pd_op.fetch"]
    return {**count(kinds), "outputs": outputs, "engines": list(moved.values())}


def load(folder: str) -> None:
    import paddle

    def engine_files() -> dict[str, int]:
        return {each.name: each.stat().st_mtime_ns for each in Path(folder).glob(_ENGINES_2)}

    if is_legacy():
        config = with_tensorrt(folder)
    else:
        text = Path(folder, "trt.json").read_text()
        for path, name in json.loads(Path(folder, "engines.json").read_text()).items():
            text = text.replace(json.dumps(path), json.dumps(f"{folder}/{name}"))
        Path(folder, "loaded.json").write_text(text)
        Path(folder, "loaded.pdiparams").write_bytes(b"".join(map(Path.read_bytes, Path(folder).glob("trt.pdiparams"))))
        config = configure(folder, "loaded")
        config.enable_use_gpu(256, 0)
    before = engine_files()
    _keep(folder, paddle.inference.create_predictor(config))
    if engine_files() != before:  # Paddle only warns
        raise Refusal("reload", "Paddle built an engine again, in place of loading the saved one")


def load_on_cpu(folder: str) -> None:
    import paddle

    config = configure(folder)
    config.switch_ir_optim(False)
    config.disable_mkldnn()
    _keep(folder, paddle.inference.create_predictor(config))


def run(folder: str, names: list[str]) -> None:
    import numpy as np

    with np.load(Path(folder, "inputs.npz")) as arrays:
        feeds = {name: arrays[f"arr_{index}"] for index, name in enumerate(names)}
    np.savez(Path(folder, "outputs.npz"), *predict(_loaded[folder], feeds))


def _keep(folder: str, predictor: Any) -> None:
    for old in [each for each in _loaded if not Path(each).exists()]:
        del _loaded[old]
    _loaded[folder] = predictor


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Paddle prints
    actions: dict[str, Any] = {each.__name__: each for each in (about, build, load, load_on_cpu, run)}
    for line in sys.stdin:
        action, arguments = json.loads(line)
        try:
            answer = ["done", actions[action](**arguments)]
        except Refusal as refusal:
            answer = list(refusal.args)
        except Exception as error:
            words = str(error).rpartition("Error Message Summary:")[2].strip("-\n ")
            words = words.rpartition("Error: ")[2] if "In user code:" in words else words  # the stack of its tracing
            answer = ["error", f"{type(error).__name__}: {words[:1500]}"]
        print(json.dumps(answer), file=answers, flush=True)


if __name__ == "__main__":
    main()
