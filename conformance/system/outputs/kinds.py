"""The kinds of file that the suite writes, and how to know one that any release of it wrote."""

import json
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from conformance.system import limits
from conformance.system.outputs import ledger

_HEAD = 4096
_NOT_OURS = (ValueError, LookupError, TypeError, EOFError, RuntimeError, lzma.LZMAError, zipfile.BadZipFile, zlib.error)
_VERDICT = rb"(Passed|Partial|Inconclusive|Failed|Incomplete)"
_REPRODUCED = ("model.json", "model.pdiparams", "model.onnx", "inputs.json", "expected.json", "reproduce.sh")


@dataclass(frozen=True)
class Kind:
    name: str
    test: Callable[[Path], object]

    def holds(self, path: Path) -> bool:
        """Return whether the file is one of this kind that the suite wrote."""
        try:
            return bool(self.test(path))
        except _NOT_OURS:
            return False


def _head(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_HEAD)


def _starts(pattern: bytes) -> Callable[[Path], object]:
    return lambda path: re.match(pattern, _head(path), re.DOTALL)


def _is_results(path: Path) -> object:
    head = _head(path)
    if head.startswith(b"\xfd7zXZ"):
        with lzma.open(path) as file:
            head = file.read(_HEAD)
    return re.match(rb'\{"format": \d+, "run": "(\\.|[^"\\])*", "started": "[^"]+", "tier": "', head)


def _is_summary(path: Path) -> bool:
    """Every line must be ours, since people paste a summary into their own notes."""
    if not re.match(b"## " + _VERDICT + b": ", _head(path)) or path.stat().st_size > limits.TEXT_BYTES:
        return False
    headings = "New in this run|Nothing is new in this run|From earlier runs|Failures|The run|Against `.*"
    shapes = rf"|### ({headings})|(- |Run |Against |Command: |Commit: |\*\*.*\*\* )?`.*`|- and \d+ more|\| .* \|"
    lines = path.read_text("utf-8").splitlines()[1:]
    return any(line.startswith("Run `") for line in lines) and all(re.fullmatch(shapes, line) for line in lines)


def _is_bundle(path: Path) -> bool:
    with zipfile.ZipFile(path) as bundle, bundle.open("manifest.json") as manifest:
        return re.match(rb'\{"format": \d+, "tier": "\w+", "seed": ', manifest.read(_HEAD)) is not None


def _is_library(path: Path) -> bool:
    if not _head(path).startswith(b"\x7fELF") or path.stat().st_size > limits.MODEL_BYTES:
        return False
    content = path.read_bytes()
    return all(word in content for word in (b"getCreators\0", b"DCNv2\0", b"add_shares\0"))


def _is_export(path: Path) -> bool:
    """Release 0.1.0 kept no ledger. Its ONNX files have no producer, and name every node in one way."""
    if ledger.lists(path):
        return True
    if not _head(path).startswith(b"\x08\x0a\x3a") or path.stat().st_size > limits.MODEL_BYTES:
        return False  # those bytes are IR version 10, and then at once the graph
    import onnx
    from google.protobuf.message import DecodeError

    try:
        model = onnx.load_from_string(path.read_bytes())
    except DecodeError:
        return False
    has_our_names = all(re.fullmatch(rf"/{re.escape(node.op_type)}_\d+", node.name) for node in model.graph.node)
    return model.graph.name == "paddle" and has_our_names and "trt.plugins" in [x.domain for x in model.opset_import]


def _is_reproduction(path: Path) -> object:
    """Release 0.1.0 kept no ledger. There, the script's first lines show whose folder it is."""
    script = path.with_name("reproduce.sh")
    if path.with_name(ledger.NAME).exists() or path.name not in _REPRODUCED or not script.is_file():
        return ledger.lists(path)
    return re.match(rb"#!/bin/sh\n# \S+: [\w-]+ in \w+ on \S+\n", _head(script))


def packed(kind: str) -> Kind:
    """Return the kind of the files that `archive.pack` makes with this name."""

    def test(path: Path) -> bool:
        with zipfile.ZipFile(path) as zipped, zipped.open("document.json") as document:
            return document.read(_HEAD).startswith(f'{{"kind": {json.dumps(kind)}, "format": '.encode())

    return Kind(f"a {kind}", test)


RESULTS = Kind("a result file", _is_results)
PAGE = Kind(
    "a report", _starts(rb"<!doctype html>\s*<html lang=\"en\">.*<title>" + _VERDICT + rb": .*</title>\n<style>\.uplot")
)
SUMMARY = Kind("a summary", _is_summary)
JUNIT = Kind("a JUnit file", _starts(rb'<testsuite name="conformance" tests="'))
PYTEST_JUNIT = Kind("a JUnit file", _starts(rb"<\?xml [^>]*>\s*<testsuites[^>]*><testsuite name=\"[^\"]*\" errors=\""))
BUNDLE = Kind("a bundle", _is_bundle)
LIBRARY = Kind("a plugin library", _is_library)
LOCK = Kind("a lock file", _starts(rb"(\xef\xbb\xbf)?(#[^\n]*\n)*format \d+\s+stamp "))
MUTATION = Kind("a state file of `conformance mutate`", _starts(rb'\{"kind": "mutation", "format": '))
EXPORT = Kind("an export", _is_export)
REPRODUCTION = Kind("a part of a reproduction", _is_reproduction)
LEDGER = Kind("a list of written files", _starts(re.escape(ledger.START)))
FILE_LIST = Kind("a list of a record's files", _starts(rb'\["[^"]+"(, "|\]$)'))
KERNEL = Kind(
    "a compiled kernel", lambda path: path.suffix in (".cubin", ".ptx") and _starts(rb"\x7fELF|\.entry")(path)
)
HOST = Kind("a host of compiled plugins", lambda path: path.suffix == ".so" and _head(path).startswith(b"\x7fELF"))
CACHED = Kind("a cache entry", lambda path: re.fullmatch(r"[0-9a-f]{16,64}(\.\w+)?", path.name))
"""The name is a hash of what the entry depends on, so a file at that very path is ours, however damaged."""
