"""Runs the preprocessing of Paddle's own toolkits. Importing them would need dozens of packages, so only the classes
and functions of single files are run."""

import ast
import copy
import math
import subprocess
import sys
import typing
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

WHEELS = ["paddlex==3.7.2", "paddleseg==2.8.0", "paddledet==2.6.0", "paddleocr==2.10.0"]


def install(folder):
    command = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--no-compile", "--retries=0", *WHEELS]
    done = subprocess.run([*command, "--target", str(folder)], capture_output=True, text=True)
    if done.returncode:
        pytest.skip(f"not-run: the toolkits cannot be installed: {done.stderr.strip().splitlines()[-1]}")
    return folder


def _run(definitions, names):
    for each in definitions:
        each.decorator_list = []
    future = ast.parse("from __future__ import annotations").body
    exec(compile(ast.Module([*future, *definitions], []), "a toolkit", "exec"), names)


def load(path, **given):
    """Return the file's own definitions and constants, by name."""
    names = {"np": np, "cv2": cv2, "math": math, "Image": Image, "ImageOps": ImageOps, "ndarray": np.ndarray}
    names |= {"Sequence": typing.Sequence, "logging": SimpleNamespace(warning=print), **given}
    for each in ast.parse(path.read_text()).body:
        if isinstance(each, ast.ClassDef | ast.FunctionDef | ast.Assign):
            try:
                _run([each], names)
            except NameError:  # it builds on something that preprocessing does not need
                continue
    return names


def builders(path, names):
    """Return the functions with which a predictor of PaddleX makes each step."""
    found, names = {}, load(path, **names)
    for each in ast.walk(ast.parse(path.read_text())):
        for mark in getattr(each, "decorator_list", ()):
            if isinstance(mark, ast.Call) and ast.unparse(mark.func).endswith("register"):
                _run([copy.deepcopy(each)], names)
                found[mark.args[0].value] = names[each.name]
    return found


def paddlex(site, kind, steps, image, model_name):
    """Return what PaddleX makes of an RGB image: an array, or for a detector a dict."""
    models = site / "paddlex/inference/models"
    funcs = SimpleNamespace(**load(models / "common/vision/funcs.py"))
    common = load(models / "common/vision/processors.py", F=funcs)
    common |= {f"Common{name}": common[name] for name in ("Resize", "Normalize")}
    common["validate_text_rec_image_array"] = lambda *_, **__: None
    is_detector = kind in ("object_detection", "keypoint_detection")
    made = {}
    for each in dict.fromkeys([*["object_detection"] * is_detector, kind]):
        common = load(models / each / "processors.py", **common)
        made |= builders(models / each / "predictor.py", common)
    predictor = SimpleNamespace(
        model_name=model_name, **dict.fromkeys(["limit_side_len", "limit_type", "input_shape", "use_udp"])
    )
    data = {"img": image, "img_size": image.shape[1::-1]} if is_detector else image
    for name, settings in steps:
        if name == "DecodeImage":
            data = np.ascontiguousarray(data[..., ::-1]) if settings["img_mode"] == "BGR" else data
            continue
        for option in "limit_side_len", "limit_type":  # PaddleX takes these only as options, and we also from the file
            setattr(predictor, option, settings.get(option))
        step = made[name](predictor, **settings)
        result = (step[1] if isinstance(step, tuple) else step)([data])
        data = result[0][0] if name in ("DetResizeForTest", "PaddingTableImage") else result[0]
    return data
