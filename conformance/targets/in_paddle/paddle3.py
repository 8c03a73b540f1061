"""Engines in Paddle 3.x. `paddle.tensorrt` builds them, and saves a program whose engine ops hold their paths."""

from __future__ import annotations

import contextlib
import json
import os
import shutil
from pathlib import Path
from typing import Any, Iterator, Sequence

from conformance.targets.in_paddle import pir_json, pir_versions
from conformance.targets.in_paddle.predictor import configure, count, readable_program, warmup_feeds

ENGINES = "engines.json"
"""Maps each path in the converted program to the name of that engine's copy in the folder."""
_PATH_ATTRIBUTE = "engine_serialized_data"


def build(folder: str, inputs: dict[str, Any], precision: str, samples: Sequence[str]) -> dict[str, Any]:
    import paddle
    from paddle.tensorrt.export import Input, PrecisionMode, TensorRTConfig, convert
    from paddle.tensorrt.util import TensorRTConfigManager

    program = readable_program(folder)
    runs = warmup_feeds(folder, inputs, samples)
    # Early versions of `Input` take no name, and stand for the program's inputs in order.
    names = pir_json.input_names(pir_json.read(program))
    config = TensorRTConfig(
        inputs=[Input(warmup_data=tuple(feeds[name] for feeds in runs)) for name in names],
        min_subgraph_size=1,
        precision_mode={"fp32": PrecisionMode.FP32, "tf32": PrecisionMode.FP32, "fp16": PrecisionMode.FP16}[precision],
        save_model_dir=str(Path(folder, "trt")),
    )
    # The converters read the precision from this singleton. In early versions it keeps the first one of the process.
    TensorRTConfigManager(config).trt_config = config
    # Early versions write engines under the home folder, by a name that leaves out weights and precision. Another
    # worker could overwrite ours there.
    with _home(Path(folder, "home")), paddle.static.scope_guard(paddle.static.Scope()):
        convert(str(program.with_suffix("")), config)
    return collect_engines(folder)


def collect_engines(folder: str) -> dict[str, Any]:
    """Copy the engines of the converted program into the folder, and describe that program."""
    program = pir_versions.load(Path(folder, "trt.json"))  # the ops are freed with it
    ops = [op for op in program.global_block().ops if not op.name().startswith("builtin.")]
    # `attrs()` raises on an engine op.
    paths = [op.str_attr(_PATH_ATTRIBUTE) for op in ops if op.name() == "pd_op.tensorrt_engine"]
    copies = {path: f"engine{index}.trt" for index, path in enumerate(paths)}
    for path, name in copies.items():
        shutil.copyfile(path, Path(folder, name))
    Path(folder, ENGINES).write_text(json.dumps(copies))
    kinds = [op.name().partition(".")[2] for op in ops]
    outputs = [op.operand_source(0).dtype.name.lower() for op in ops if op.name() == "pd_op.fetch"]
    return {**count(kinds), "outputs": outputs, "engines": list(copies.values())}


def load(folder: str) -> Any:
    """Return a predictor that runs the folder's engines."""
    import paddle

    config = configure(folder, relocate_engines(folder))
    config.enable_use_gpu(256, 0)
    return paddle.inference.create_predictor(config)


def relocate_engines(folder: str) -> str:
    """Write a copy of the converted model whose engine ops name the engines in this folder, and return its name."""
    copies = json.loads(Path(folder, ENGINES).read_bytes())
    document = pir_json.read(Path(folder, "trt.json"))
    for op in pir_json.ops(document, "1.tensorrt_engine"):
        path = pir_json.attributes(op)[_PATH_ATTRIBUTE]
        path["D"] = str(Path(folder, copies[path["D"]]))
    pir_json.write(Path(folder, "loaded.json"), document)
    parameters = Path(folder, "trt.pdiparams")  # Paddle writes none if all weights are in engines
    Path(folder, "loaded.pdiparams").write_bytes(parameters.read_bytes() if parameters.is_file() else b"")
    return "loaded"


@contextlib.contextmanager
def _home(folder: Path) -> Iterator[None]:
    """Make `folder` the home folder for a while."""
    real_home = os.environ.get("HOME")
    folder.mkdir(exist_ok=True)
    os.environ["HOME"] = str(folder)
    try:
        yield
    finally:
        if real_home is None:
            del os.environ["HOME"]
        else:
            os.environ["HOME"] = real_home
