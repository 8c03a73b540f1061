"""Runs in a worker: the quick questions that spare a mutant most of its checks. None of them kills a mutant."""

import hashlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from conformance.errors import FatalError, Finding, NotRun
from conformance.mutate import loading, tracing
from conformance.system.folders import Folder
from conformance.targets.base import Source, Target


def conversions(target: Target, sources: Sequence[Source]) -> list[bytes]:
    """Return a hash of what converting each source gives: its graph, or its error."""
    return [_conversion(target, source) for source in sources]


def traced_conversions(target: Target, sources: Sequence[Source]) -> list[tuple[bytes, set[tracing.Line]]]:
    """As `conversions`, with the lines that each one executes."""
    loading.import_all(target.folders, with_plugins=False)
    tracing.take()
    return [(tracing.traced(_conversion, target, source), tracing.take().lines) for source in sources]


def traced_import(folders: Sequence[Folder], with_plugins: bool) -> set[tracing.Line]:
    """Import everything, and return the lines of functions that importing executes, such as those of decorators."""
    tracing.traced(loading.import_all, folders, with_plugins)
    return tracing.take().lines


def compiles_differently(kernels: Sequence[Any], architecture: str, change: loading.Change) -> bool:
    """Return whether the change alters the machine code of any of the kernels. Raise if one does not compile."""
    loading.substitute_kernel(None)
    try:
        before = [kernel.compile(architecture) for kernel in kernels]
    except Finding as finding:
        raise NotRun(f"even without any mutation, {finding.gist}") from None
    loading.substitute_kernel(change)
    return before != [kernel.compile(architecture) for kernel in kernels]


def preprocessor_log(kernel: Any, architecture: str, marked: Mapping[Path, str]) -> str:
    """Return the compiler's messages for the kernel, with the `marked` texts in place of their files."""
    from conformance.plugin import kernels

    source = kernel.source.resolve()
    text = marked.get(source) or source.read_text("utf-8")
    kernels.substitute({**marked, source: f"{text}\n#error stop before the slow part\n"})
    try:
        kernel.compile(architecture)
    except Finding as finding:
        return finding.message
    raise FatalError(f"{source} compiles in spite of an #error at its end")


def kernels_on(target: Target, source: Source, device: Any) -> tuple[list[Any], str | None]:
    """Return the kernels that the case would launch on `device`, and what stopped its plugins, if anything did."""
    from conformance.plugin import compile_only
    from conformance.runtime import host

    for folder in target.folders:
        host.register(folder)
    spans = {name: host.Span(dtype, source.shapes[name]) for name, dtype in source.dtypes.items()}
    launches, stopped_by = compile_only.launched_kernels(target.convert(source), spans, device)
    return [launch.kernel for launch in launches], stopped_by


def _conversion(target: Target, source: Source) -> bytes:
    try:
        converted = target.convert(source)
    except FatalError:
        raise
    except Exception as error:
        converted = f"{type(error).__name__}: {error}".encode(errors="replace")
    return hashlib.sha256(converted).digest()
