"""Paddle's own exporter, then TensorRT."""

import contextlib
import importlib.metadata
import importlib.util
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from conformance.errors import Finding, NotRun, Unsupported
from conformance.targets.base import Source
from conformance.targets.via_onnx import OnnxTarget, with_ends_in

OPSET = 17
"""It raises this by itself where an op needs more."""


class Paddle2Onnx(OnnxTarget):
    name = "paddle2onnx"
    converts_with_paddle = True

    @classmethod
    def version(cls) -> str | None:
        return importlib.metadata.version(cls.name) if importlib.util.find_spec(cls.name) else None

    def convert(self, source: Source) -> bytes:
        if not (importlib.util.find_spec("paddle") and self.version()):
            raise NotRun("Paddle2ONNX is not installed: install the `paddle2onnx` extra, or pass a bundle made with it")
        if source.precision.name == "bf16":
            raise Unsupported("Paddle2ONNX exports no bf16")
        import onnx
        import paddle2onnx

        half = source.precision.name == "fp16"
        with tempfile.TemporaryDirectory() as folder, _printed() as log:
            for name, content in source.saved_model().items():
                Path(folder, name).write_bytes(content)
            files = (f"{folder}/model.json", f"{folder}/model.pdiparams")
            try:  # with no file to save to, it runs no other tool on its result
                exported = paddle2onnx.export(*files, None, OPSET, export_fp16_model=half)
            except (SystemExit, UnboundLocalError):  # its two ways of giving up
                exported = b""
            log.seek(0)
            said = re.sub(r"\x1b\[[0-9;]*m", "", log.read().decode(errors="replace"))
        if exported:  # an fp16 export keeps its inputs and outputs in fp32
            model = onnx.load_from_string(exported)
            return (with_ends_in(model, "float32", "float16") if half else model).SerializeToString()
        errors = [line.strip() for line in said.splitlines() if "ERROR" in line or "unsupported" in line.lower()]
        reason = " ".join(dict.fromkeys(re.sub(r"^.*?\[ERROR\]\s*", "", line) for line in errors[:3]))
        if re.search(r"unsupported|support|invalid", reason, re.IGNORECASE):
            raise Unsupported(reason)
        raise Finding("error", f"Paddle2ONNX gave no model: {reason or said[-300:]}")

    def convert_command(self, source: Source) -> str:
        half = ["--export_fp16_model", "True"] * (source.precision.name == "fp16")
        files = "--model_dir . --model_filename model.json --params_filename model.pdiparams --save_file exported.onnx"
        return " ".join([f"paddle2onnx {files} --opset_version {OPSET} --optimize_tool None", *half])


@contextlib.contextmanager
def _printed() -> Iterator[IO[bytes]]:
    """What C++ code writes to the standard output. Its last words before an abort go to the standard error."""
    with tempfile.TemporaryFile() as log:
        kept = os.dup(1)
        os.dup2(log.fileno(), 1)
        try:
            yield log
        finally:
            os.dup2(kept, 1)
            os.close(kept)
