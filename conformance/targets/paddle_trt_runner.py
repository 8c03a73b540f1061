"""Serves the `paddle-trt` target from the user's interpreter. It needs only Paddle, NumPy and Python 3.8.

Each request is one line of JSON: the name of an action and its arguments. Each answer is one line too: `done` and the
result, or a kind of failure and its details. Models and tensors travel as files in the `folder` that a request names.
"""

from __future__ import annotations

import json
import os
import sys
from pathlib import Path
from typing import Any, Sequence

import numpy as np

from conformance.targets.in_paddle import paddle2, paddle3
from conformance.targets.in_paddle.environment import about, is_legacy, precision_problem, version
from conformance.targets.in_paddle.errors import Refusal, answer_for
from conformance.targets.in_paddle.paddle2 import collect_shapes, ops_after, with_tensorrt
from conformance.targets.in_paddle.predictor import (
    configure,
    configure_for_cpu,
    count,
    predict,
    read_feeds,
    readable_program,
    zeros,
)

__all__ = [
    "Refusal",
    "about",
    "build",
    "collect_shapes",
    "configure",
    "count",
    "is_legacy",
    "load",
    "load_on_cpu",
    "main",
    "ops_after",
    "predict",
    "run",
    "with_tensorrt",
    "zeros",
]

_predictors: dict[str, Any] = {}
"""The predictor of each folder that has been loaded."""


def build(folder: str, inputs: dict[str, Any], precision: str, samples: Sequence[str] = ()) -> dict[str, Any]:
    """Build the engines into the folder. Return `engine_ops`, `fallbacks`, `outputs` (dtypes) and `engines` (files).

    `inputs` has each input's dtype and three shapes. `samples` names the files of the case's own inputs.
    """
    import paddle

    if is_legacy():
        readable_program(folder)  # refuses a model with no .pdmodel before the GPU is touched
    problem = precision_problem(precision, paddle.device.cuda.get_device_capability())
    if problem:
        raise Refusal("unsupported", problem)
    build_engines = paddle2.build if is_legacy() else paddle3.build
    built = build_engines(folder, inputs, precision, samples)
    if not (built["engine_ops"] or built["fallbacks"]):
        raise Refusal("unsupported", "Paddle built no engine, since its passes left nothing to compute")
    return built


def load(folder: str) -> None:
    """Load the engines that `build` left in the folder."""
    if not Path(folder, paddle2.SHAPES if is_legacy() else paddle3.ENGINES).is_file():
        other = "3.x" if is_legacy() else "2.x"
        raise Refusal("unsupported", f"Paddle {version()} cannot load the engines of Paddle {other}")
    _keep(folder, paddle2.load(folder) if is_legacy() else paddle3.load(folder))


def load_on_cpu(folder: str) -> None:
    """Load the program without TensorRT."""
    import paddle

    _keep(folder, paddle.inference.create_predictor(configure_for_cpu(folder)))


def run(folder: str, names: list[str]) -> None:
    """Run the loaded model on `inputs.npz`, and write `outputs.npz`."""
    feeds = read_feeds(Path(folder, "inputs.npz"), names)
    np.savez(Path(folder, "outputs.npz"), *predict(_predictors[folder], feeds))


def _keep(folder: str, predictor: Any) -> None:
    """Keep the predictor for `run`, and free those whose folders the target has deleted."""
    for deleted in [each for each in _predictors if not Path(each).exists()]:
        del _predictors[deleted]
    _predictors[folder] = predictor


def main() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what Paddle prints must not mix with the answers
    actions: dict[str, Any] = {each.__name__: each for each in (version, about, build, load, load_on_cpu, run)}
    for line in sys.stdin:
        action, arguments = json.loads(line)
        try:
            answer = ["done", actions[action](**arguments)]
        except Exception as error:
            answer = answer_for(error)
        print(json.dumps(answer, default=str), file=answers, flush=True)
