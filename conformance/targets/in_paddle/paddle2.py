"""Engines in Paddle 2.x. A pass of the predictor builds them, and keeps them in a cache folder."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any, Sequence

from conformance.targets.in_paddle.errors import Refusal
from conformance.targets.in_paddle.predictor import configure, configure_for_cpu, count, predict, warmup_feeds

SHAPES = "shapes.pbtxt"
_ENGINES = "trt_serialized_*"


def build(folder: str, inputs: dict[str, Any], precision: str, samples: Sequence[str]) -> dict[str, Any]:
    Path(folder, "precision.txt").write_text(precision)
    outputs = collect_shapes(folder, inputs, samples)
    kinds = ops_after("tensorrt_subgraph_pass", with_tensorrt(folder), folder)
    return {**count(kinds), "outputs": outputs, "engines": sorted(_engine_files(folder))}


def load(folder: str) -> Any:
    """Return a predictor that runs the folder's engines."""
    import paddle

    before = _engine_files(folder)
    predictor = paddle.inference.create_predictor(with_tensorrt(folder))
    if _engine_files(folder) != before:  # Paddle only warns when it cannot load one
        raise Refusal("error", "Paddle built an engine again, in place of loading the saved one")
    return predictor


def collect_shapes(folder: str, inputs: dict[str, Any], samples: Sequence[str] = ()) -> list[str]:
    """Run the program on the CPU, write every tensor's shape range to the folder, and return the outputs' dtypes.

    The inputs' ranges are not enough: an engine that follows an op that fell back reads inner tensors.
    """
    import paddle

    config = configure_for_cpu(folder)
    config.collect_shape_range_info(str(Path(folder, SHAPES)))
    predictor = paddle.inference.create_predictor(config)
    for feeds in warmup_feeds(folder, inputs, samples):
        outputs = predict(predictor, feeds)
    del predictor  # its destructor writes the file
    return [output.dtype.name for output in outputs]


def with_tensorrt(folder: str) -> Any:
    """Return the configuration that builds the engines, or loads those that the folder holds."""
    from paddle.inference import PrecisionType

    precision = Path(folder, "precision.txt").read_text()
    modes = {"fp32": PrecisionType.Float32, "tf32": PrecisionType.Float32, "fp16": PrecisionType.Half}
    if precision not in modes:
        raise Refusal("unsupported", f"Paddle 2.x has no TensorRT engines in {precision}")
    config = configure(folder)
    config.enable_use_gpu(256, 0)
    config.enable_tensorrt_engine(
        min_subgraph_size=0, precision_mode=modes[precision], use_static=True, use_calib_mode=False
    )
    config.set_optim_cache_dir(folder)
    config.enable_tuned_tensorrt_dynamic_shape(str(Path(folder, SHAPES)), False)
    return config


def ops_after(name: str, config: Any, folder: str) -> list[str]:
    """Create the predictor, and return the kinds of the ops in the program as the pass `name` left it.

    In debug mode, Paddle dumps the program into its cache folder after each pass.
    """
    import paddle

    files_before = set(Path(folder).iterdir())
    working_folder = Path.cwd()
    config.switch_ir_debug(True)
    # Paddle names a dump after the text between the first "_ir_" and ".dot" of its path. The folder's may hold either.
    config.set_optim_cache_dir(".")
    os.chdir(folder)
    try:
        paddle.inference.create_predictor(config)
    finally:
        os.chdir(working_folder)
    program = paddle.base.proto.framework_pb2.ProgramDesc.FromString(Path(folder, f"{name}.pdmodel").read_bytes())
    for dump in set(Path(folder).iterdir()) - files_before - set(Path(folder).glob(_ENGINES)):
        dump.unlink()
    return [op.type for op in program.blocks[0].ops]


def _engine_files(folder: str) -> dict[str, int]:
    """Return when each engine file was written, by name."""
    return {path.name: path.stat().st_mtime_ns for path in Path(folder).glob(_ENGINES)}
