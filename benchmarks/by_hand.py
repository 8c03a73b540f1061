"""The least that a user does by hand to try a model: python by_hand.py FOLDER FILE.onnx

It runs Paddle's predictor once and ONNX Runtime once, and builds one engine. The ONNX file is there already.
"""

import sys
from pathlib import Path

import numpy as np
import onnxruntime
import paddle.inference
import tensorrt_rtx as trt  # type: ignore[import-untyped]


def main(folder: Path, graph: Path) -> None:
    feeds = dict(np.load(folder / "in.npz"))
    [weights] = folder.glob("*.pdiparams")
    program = next(path for path in map(weights.with_suffix, (".json", ".pdmodel")) if path.exists())
    settings = paddle.inference.Config(str(program), str(weights))
    settings.disable_onednn()  # with it, the predictor refuses PP-YOLOE
    predictor = paddle.inference.create_predictor(settings)
    for name, array in feeds.items():
        predictor.get_input_handle(name).copy_from_cpu(array)
    predictor.run()

    session = onnxruntime.InferenceSession(graph)
    halves = {each.name for each in session.get_inputs() if each.type == "tensor(float16)"}
    session.run(None, {name: array.astype("float16") if name in halves else array for name, array in feeds.items()})

    logger = trt.Logger(trt.Logger.ERROR)
    builder = trt.Builder(logger)
    network, config = builder.create_network(0), builder.create_builder_config()
    parser, profile = trt.OnnxParser(network, logger), builder.create_optimization_profile()
    assert parser.parse_from_file(str(graph))
    for name, array in feeds.items():
        profile.set_shape(name, *[array.shape] * 3)
    config.add_optimization_profile(profile)
    assert builder.build_serialized_network(network, config)


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
