"""The `paddle2onnx` target: Paddle's own exporter writes an ONNX model, and TensorRT builds it."""

import faulthandler
import importlib.metadata
import importlib.util
import multiprocessing
import os
import re
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from conformance.errors import Finding, NotRun, Unsupported
from conformance.system.folders import Folder
from conformance.targets.base import Offer, Source
from conformance.targets.via_onnx import OnnxTarget, with_ends_in

OPSET = 17
"""The ONNX opset to ask for by default. Paddle2ONNX picks a higher one by itself where an op needs it."""


class Paddle2Onnx(OnnxTarget):
    name = "paddle2onnx"
    converts_with_paddle = True

    def version(self) -> str | None:
        return importlib.metadata.version(self.name) if importlib.util.find_spec(self.name) else None

    def offers(self, folders: Sequence[Folder]) -> list[Offer]:
        """It has converters of its own, and takes only the libraries that a folder names."""
        return [Offer() for folder in folders if folder.has("compiled")]

    def convert(self, source: Source) -> bytes:
        if not (importlib.util.find_spec("paddle") and self.version()):
            raise NotRun("Paddle2ONNX is not installed: install the `paddle2onnx` extra, or pass a bundle made with it")
        if source.precision.name == "bf16":
            raise Unsupported("Paddle2ONNX exports no bf16")
        import onnx
        import paddle2onnx

        is_fp16 = source.precision.name == "fp16"
        with tempfile.TemporaryDirectory() as folder_name:
            folder = Path(folder_name)
            for file_name, content in source.saved_model().items():
                (folder / file_name).write_bytes(content)
            # The exporter often aborts. Running it in a fork saves importing Paddle again for the next case.
            arguments = paddle2onnx, folder, is_fp16, self.opset or OPSET
            child = multiprocessing.get_context("fork").Process(target=_export, args=arguments)
            child.start()
            child.join()
            if child.exitcode == 0:
                model = onnx.load(folder / "exported.onnx")
                if is_fp16:  # the exporter's fp16 models keep their inputs and outputs in fp32
                    model = with_ends_in(model, "float32", "float16")
                return model.SerializeToString()
            log = _without_colours((folder / "log").read_text(errors="replace"))
        reason = _errors_in(log) or "it gave no reason"
        if "not supported yet" in log or "Due to the unsupported operators" in log:
            raise Unsupported(reason)
        killed_by_signal = (child.exitcode or 0) < 0
        raise Finding("abort" if killed_by_signal else "error", f"Paddle2ONNX gave no model: {reason}")

    def convert_command(self, source: Source) -> str:
        """Return the shell command that does the same export, in a folder that holds the saved model."""
        files = "--model_dir . --model_filename model.json --params_filename model.pdiparams --save_file exported.onnx"
        command = f"paddle2onnx {files} --opset_version {self.opset or OPSET} --optimize_tool None"
        if source.precision.name == "fp16":
            call = 'convert_to_fp16("exported.onnx", "exported.onnx", False)'
            command += f" && python3 -c 'import paddle2onnx; paddle2onnx.paddle2onnx_cpp2py_export.{call}'"
        return command


def _without_colours(log: str) -> str:
    return re.sub(r"\x1b\[[0-9;]*m", "", log)


def _errors_in(log: str) -> str:
    """Return the log's distinct `[ERROR]` messages and comma-separated lists of ops, joined into one short text."""
    matches = re.findall(r"\[ERROR\](?:\s*\[Paddle2ONNX\])?\s*(.*)|^(\w+(?:,\w+)*,)$", log, re.MULTILINE)
    distinct = dict.fromkeys(message or op_list for message, op_list in matches)
    return " ".join(distinct)[:500]


def _export(paddle2onnx: ModuleType, folder: Path, is_fp16: bool, opset: int) -> None:
    """Write `exported.onnx` in `folder`, and all output to `log`. This runs in a forked process."""
    faulthandler.disable()
    with (folder / "log").open("wb") as log:
        for descriptor in (1, 2):  # stdout and stderr
            os.dup2(log.fileno(), descriptor)
    # When it is given no file to save to, the exporter runs no optimizer on its result.
    exported = paddle2onnx.export(f"{folder}/model.json", f"{folder}/model.pdiparams", None, opset)
    if not exported:
        sys.exit(1)
    path = folder / "exported.onnx"
    path.write_bytes(exported)
    if is_fp16:  # `export` ignores its own `export_fp16_model` argument
        paddle2onnx.paddle2onnx_cpp2py_export.convert_to_fp16(str(path), str(path), False)
