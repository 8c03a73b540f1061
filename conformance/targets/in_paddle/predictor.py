"""What Paddle 2.x and 3.x share: the predictor, its inputs, and counting the ops that are in engines."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Iterable, Sequence

import numpy as np

from conformance.targets.in_paddle import pdmodel_versions, pir_json, pir_versions
from conformance.targets.in_paddle.environment import is_legacy
from conformance.targets.in_paddle.errors import Refusal

_NOT_COMPUTED = {"feed", "fetch", "data", "full", "full_int_array", "tensorrt_engine"}
_ONE_FLOAT_TYPE = {"#": "0.t_dtensor", "D": [{"#": "0.t_f32"}, [1], "NCHW", [], 0]}
_ONE_FLOAT_FILE = bytes(16) + bytes([4, 0, 0, 0]) + bytes([8, 5, 16, 1]) + bytes(4)
"""A `.pdiparams` file: a header, the length of the tensor's description, "float32 of shape [1]", and the value 0."""


def configure(folder: str, name: str = "model") -> Any:
    """Return a predictor's configuration for a program in the folder. Paddle 2.x always gets the `.pdmodel`."""
    import paddle

    program = readable_program(folder, name)
    parameters = program.with_suffix(".pdiparams")
    if not parameters.stat().st_size and paddle.__version__.startswith("3.0."):
        _add_unused_parameter(program, parameters)
    # The predictor refuses an empty file.
    config = paddle.inference.Config(str(program), str(parameters) if parameters.stat().st_size else "")
    config.disable_glog_info()
    return config


def configure_for_cpu(folder: str) -> Any:
    """Return a configuration that runs each op as it was saved, with Paddle's own CPU kernel."""
    config = configure(folder)
    config.switch_ir_optim(False)
    config.disable_mkldnn()
    return config


def readable_program(folder: str, name: str = "model") -> Path:
    """Return the program's file, after rewriting it for this Paddle if necessary. Refuse one that it would misread."""
    import paddle

    pir = Path(folder, f"{name}.json")
    program = Path(folder, "legacy.pdmodel") if is_legacy() else pir
    no_form = f"the model has no form that Paddle {paddle.__version__} reads"
    if not program.is_file():
        raise Refusal("unreadable", no_form)
    if is_legacy():
        difference = pdmodel_versions.difference(program, pir)
        if difference:
            raise Refusal("unsupported", f"{no_form}: {difference}")
    else:
        document = pir_json.read(pir)
        pir_versions.adapt(document)
        pir_json.write(pir, document)
    return program


def predict(predictor: Any, feeds: dict[str, Any]) -> list[Any]:
    for name in predictor.get_input_names():
        predictor.get_input_handle(name).copy_from_cpu(feeds[name])
    predictor.run()
    return [predictor.get_output_handle(name).copy_to_cpu() for name in predictor.get_output_names()]


def read_feeds(path: Path, names: Iterable[str]) -> dict[str, Any]:
    """Read one run's inputs. The file holds them by position, since an input's name may be any string."""
    with np.load(path) as arrays:
        return {name: arrays[f"arr_{index}"] for index, name in enumerate(names)}


def zeros(inputs: dict[str, Any], at: int) -> dict[str, Any]:
    """Return inputs of zeros, at the smallest (0), optimal (1) or largest (2) shapes."""
    return {name: np.zeros(shapes[at], dtype) for name, (dtype, shapes) in inputs.items()}


def warmup_feeds(folder: str, inputs: dict[str, Any], samples: Sequence[str]) -> list[dict[str, Any]]:
    """Return the runs from which Paddle is to collect each tensor's shape range.

    `inputs` has each input's dtype and three shapes. `samples` names the files of the case's own inputs. Without any,
    zeros are used, which an op may not accept.
    """
    runs = [read_feeds(Path(folder, sample), inputs) for sample in samples] or [zeros(inputs, at) for at in range(3)]
    # Paddle also collects the values of short integer tensors, and reads as many from each run as the first one had.
    runs.sort(key=lambda feeds: sum(array.size for array in feeds.values()))
    # Paddle takes the most frequent extent as the optimal one, so the optimal run must outnumber all others.
    optimal = [feeds for feeds in runs if all(feeds[name].shape == tuple(inputs[name][1][1]) for name in inputs)]
    return runs + optimal[:1] * (len(runs) - 1)


def count(kinds: list[str]) -> dict[str, Any]:
    """Return the number of engine ops among `kinds`, and the kinds of the ops that compute outside them."""
    fallbacks = [kind for kind in kinds if kind not in _NOT_COMPUTED]
    return {"engine_ops": kinds.count("tensorrt_engine"), "fallbacks": fallbacks}


def _add_unused_parameter(program: Path, parameters: Path) -> None:
    """Give the program a parameter, since the predictor of Paddle 3.0 loads no program that has none."""
    document = pir_json.read(program)
    number = max(pir_json.value_types(document)) + 1
    outermost = next(pir_json.blocks(document["program"]))
    outermost["ops"].insert(0, pir_json.parameter("unused_parameter", number, _ONE_FLOAT_TYPE))
    pir_json.write(program, document)
    parameters.write_bytes(_ONE_FLOAT_FILE)
