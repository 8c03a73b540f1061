"""Runs in a worker: puts a mutant in place of the real code, in memory only."""

import importlib.abc
import importlib.machinery
import os
import resource
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NamedTuple

from conformance.system.folders import Folder

_LEAST_MEMORY = 4 << 30


class Change(NamedTuple):
    """A file, and its whole text with the mutation."""

    path: Path
    text: str


class _Finder(importlib.abc.MetaPathFinder):
    """Imports the files that may be mutated from their texts in memory. It neither reads nor writes their bytecode."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}
        self.change: Change | None = None
        self.imported: set[str] = set()

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if finder is not self)
        spec = next(filter(None, specs), None)
        if spec and spec.origin and (file := os.path.realpath(spec.origin)) in self.texts:
            is_changed = self.change and str(self.change.path) == file
            code = _compiled(self.change.text if self.change and is_changed else self.texts[file], file)
            vars(spec.loader)["get_code"] = lambda name: code
            self.imported.add(name)
        return spec


_FINDER = _Finder()


def start(texts: Mapping[Path, str], memory_shares: int | None) -> None:
    """Prepare a new worker. `texts` holds the unmutated Python files.

    With `memory_shares`, the worker may take one of that many shares of the machine's memory. A mutant that asks for
    more then fails by itself, and does not bring down the machine.
    """
    _FINDER.texts = {str(path): text for path, text in texts.items()}
    sys.meta_path.insert(0, _FINDER)
    if memory_shares and resource.getrlimit(resource.RLIMIT_DATA)[1] == resource.RLIM_INFINITY:
        physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        limit = max(physical // memory_shares, _LEAST_MEMORY)
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def import_runtime() -> None:
    importlib.import_module("conformance.targets.onnx_cpu")


def call_with(change: Change | None, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Call `function` with the mutant in place, or with the unmutated code if `change` is None."""
    python_change = change if change and change.path.suffix == ".py" else None
    if python_change != _FINDER.change:
        _forget_modules()
        _FINDER.change = python_change
    substitute_kernel(change if change != python_change else None)
    return function(*arguments, **keywords)


def substitute_kernel(change: Change | None) -> None:
    if change or "conformance.plugin.kernels" in sys.modules:  # converters need no CUDA
        from conformance.plugin import kernels

        kernels.substitute({change.path: change.text} if change else {})


def import_all(folders: Sequence[Folder], with_plugins: bool) -> None:
    """Import the converters, and the plugins if asked to. Any error is raised."""
    from conformance.convert import registry

    registry.load(folders)
    for folder in folders if with_plugins else ():
        folder.load("plugin")


def mutable_modules() -> list[ModuleType]:
    """Return the modules that are imported now from files that may be mutated."""
    return [sys.modules[name] for name in _FINDER.imported if name in sys.modules]


def mutable_files() -> Mapping[str, str]:
    return _FINDER.texts


def _forget_modules() -> None:
    """Make the next use import all converters and plugins again, so that nothing of the last mutant remains."""
    for name in _FINDER.imported:
        module = sys.modules.pop(name, None)
        package, _, attribute = name.rpartition(".")
        if module and getattr(sys.modules.get(package), attribute, None) is module:
            delattr(sys.modules[package], attribute)  # or `from package import module` would still find it
    _FINDER.imported.clear()
    if generic := sys.modules.get("conformance.plugin.generic"):
        generic.FUNCTIONS.clear()
    if "conformance.runtime.host" in sys.modules:
        _forget_creators()


_RETIRED_CREATORS: list[Any] = []
"""They are kept, since freeing what TensorRT has known can corrupt the heap."""


def _forget_creators() -> None:
    """Deregister the creators that are written in Python, including any that a `plugin.py` registered by itself."""
    from conformance.runtime import host
    from conformance.runtime.bindings import EDITION, trt

    if EDITION.takes_plugins:
        registry = trt.get_plugin_registry()
        for creator in registry.all_creators:
            if not type(creator).__module__.startswith("tensorrt"):
                _RETIRED_CREATORS.append(creator)
                registry.deregister_creator(creator)
    host.CREATORS.clear()
    host.register.cache_clear()


@lru_cache(256)
def _compiled(text: str, file: str) -> CodeType:
    return compile(text, file, "exec", dont_inherit=True)
