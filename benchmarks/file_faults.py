"""Checks Paddle2ONNX's files of some models, as exported and edited, and then with one wrong node put into each.

    python -m benchmarks.file_faults --seed N --faults 50 MODEL...

Each MODEL is a folder with a model and an `in.npz`. The simplified file is ONNX Runtime's own, at its basic level.
"""

import argparse
import random
import re
import subprocess
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from onnxruntime.transformers.float16 import convert_float_to_float16

from conformance import check_model
from conformance.api import ModelReport
from conformance.onnx_tools import subgraphs

_OTHER_OP = {"Add": "Sub", "Sub": "Add", "Mul": "Add", "Div": "Mul", "Relu": "Elu", "Sigmoid": "HardSigmoid"}
_OTHER_OP |= {"Erf": "Tanh", "Tanh": "Softsign", "HardSwish": "Relu", "GlobalAveragePool": "GlobalMaxPool"}
_WEIGHTED = ("Conv", "ConvTranspose", "MatMul", "Gemm", "BatchNormalization", "LayerNormalization")


def _files(model: Path, folder: Path) -> dict[str, Path]:
    [program] = [*model.glob("*.json"), *model.glob("*.pdmodel")]
    files = {form: folder / f"{model.name}-{form}.onnx" for form in ("exported", "simplified", "fp16")}
    names = ["--model_filename", program.name, "--params_filename", f"{program.stem}.pdiparams"]
    options = ["--save_file", str(files["exported"]), "--opset_version", "17", "--optimize_tool", "None"]
    subprocess.run(["paddle2onnx", "--model_dir", str(model), *names, *options], check=True, capture_output=True)
    session = onnxruntime.SessionOptions()
    session.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    session.optimized_model_filepath, session.log_severity_level = str(files["simplified"]), 3
    onnxruntime.InferenceSession(files["exported"], session)
    onnx.save(convert_float_to_float16(onnx.load(files["simplified"]), keep_io_types=True), files["fp16"])
    return files


def _spoil(model: onnx.ModelProto, chance: random.Random) -> onnx.NodeProto:
    """Give a node on the data's way another op, or scale its weight by up to 30%."""
    subgraphs.sort(graph := model.graph)
    data, nodes = {info.name for info in graph.input}, []
    for node in graph.node:
        if data.intersection(node.input) and node.op_type != "Shape":
            data.update(node.output)
            nodes += [node] if node.op_type in (*_OTHER_OP, *_WEIGHTED) else []
    node = chance.choice(nodes)
    if node.op_type in _OTHER_OP:
        node.op_type = _OTHER_OP[node.op_type]
    else:
        graph.initializer.append(numpy_helper.from_array(np.array(1 + chance.uniform(0.02, 0.3), "float32"), "gain"))
        graph.node.append(helper.make_node("CastLike", ["gain", node.input[1]], ["like"]))
        graph.node.append(helper.make_node("Mul", [node.input[1], "like"], ["scaled"], "wrong"))
        node.input[1] = "scaled"
    return node


def _check(model: Path, file: Path, **options: Any) -> tuple[ModelReport, float]:
    start = time.perf_counter()
    report = check_model(model, onnx=file, inputs=model / "in.npz", checks=["convert"], **options)
    return report, time.perf_counter() - start


def _moves_an_output(right: Path, wrong: Path, model: Path) -> bool:
    """Return whether some output changes by more than 2%, or by more than 0.1% in fp32."""
    answers = []
    for file in (right, wrong):
        session, arrays = onnxruntime.InferenceSession(file), np.load(model / "in.npz")
        answers.append(session.run(None, {each.name: arrays[each.name] for each in session.get_inputs()}))
    limit = 0.02 if "fp16" in right.name else 0.001
    return any(
        a.shape != b.shape or not np.linalg.norm(a - b) <= limit * np.linalg.norm(a)
        for a, b in zip(*answers, strict=True)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--seed", type=int, required=True)
    parser.add_argument("--faults", type=int, default=50)
    options = parser.parse_args()
    onnxruntime.set_default_logger_severity(3)
    chance, tally, ratios = random.Random(options.seed), Counter[str](), []
    first: dict[Path, float] = {}
    with tempfile.TemporaryDirectory() as name:
        right, wrong = [], Path(name, "wrong.onnx")
        for model in options.models:
            for form, file in _files(model, Path(name)).items():
                report, seconds = _check(model, file)
                print(model.name, form, report.verdict, (report.results[0].reason or "")[:300], flush=True)
                right += [] if report.exit_status else [(model, file)]
                first.setdefault(model, seconds)
        for model, file in chance.choices(right, k=options.faults):
            graph = onnx.load(file)
            node = _spoil(graph, chance)
            onnx.save(graph, wrong)
            report, seconds = _check(model, wrong)
            named = re.match(r"the (?:first node at fault is|node) (\S+)", report.results[0].reason or "")
            beside = [
                each
                for each in graph.graph.node
                if {*subgraphs.reads(each)} & {*node.output} or {*each.output} & {*node.input}
            ]
            is_near = named and named[1] in {each.name for each in (node, *beside)}
            if not report.exit_status:
                outcome = "missed" if _moves_an_output(file, wrong, model) else "moves no output"
            else:
                outcome = "named" if is_near else "failed, and not named"
                ratios.append(seconds / first[model])
            tally[outcome] += 1
            print(
                file.stem,
                node.name,
                outcome,
                (report.results[0].reason or "").partition("\n")[0][:200] * (not is_near),
                flush=True,
            )
    print(dict(tally), f"a failing check with its search took at most {max(ratios, default=0):.1f} times a first check")


if __name__ == "__main__":
    main()
