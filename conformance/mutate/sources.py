"""Finds the files to mutate."""

import ast
import importlib.util
from collections.abc import Iterator, Sequence
from pathlib import Path

from conformance.errors import BadInput
from conformance.mutate.mutant import SourceFile
from conformance.system import folders, paths
from conformance.system.folders import Folder

EQUIVALENTS = "equivalent-mutants.yaml"
CONVERT = paths.PACKAGE / "convert"
FOR_USERS_FOLDERS = tuple(CONVERT / f"{name}.py" for name in ("registry", "mapped", "pattern", "matching", "fusing"))
"""These act only on what is in a user's folder. So no case of ours can test them, and the unit tests do."""
_KERNEL_SUFFIXES = (".cu", ".cuh")


def builtin() -> list[SourceFile]:
    """Return the suite's own converters, passes, graph helpers, plugins and kernels."""
    files = []
    for path in sorted(CONVERT.rglob("*.py")):
        name = str(path.relative_to(paths.PACKAGE.parent))
        files.append(SourceFile(path, name, "converter", _read(path), paths.FIXTURES / EQUIVALENTS))
    for folder in folders.discover():
        files += of_folder(folder)
    return files


def named_folders(discovered: Sequence[Folder], roots: Sequence[Path]) -> list[Folder]:
    """Return the plugin folders that `--plugins` names. Each of `roots` is a plugin folder or a folder of them."""
    named = {root.resolve() for root in roots}
    children = {child.resolve() for root in roots for child in root.iterdir()}
    return [folder for folder in discovered if folder.path in named | children]


def of_folder(folder: Folder) -> list[SourceFile]:
    """Return a plugin folder's `convert.py` and `plugin.py`, the modules in it that they import, and its kernels."""
    kinds = dict.fromkeys(_with_imports(folder.path / "plugin.py", folder.path), "plugin")
    kinds |= dict.fromkeys(_with_imports(folder.path / "convert.py", folder.path), "converter")
    kinds |= dict.fromkeys(_kernel_files(folder.path), "kernel")
    if folder.path.is_relative_to(paths.PLUGINS):
        root = paths.PLUGINS.parent
        equivalents = paths.FIXTURES / EQUIVALENTS
    else:
        root = folder.path
        equivalents = folder.path / EQUIVALENTS
    return [
        SourceFile(path.resolve(), str(path.relative_to(root)), kind, _read(path), equivalents, folder.path)
        for path, kind in sorted(kinds.items())
    ]


def narrowed(files: Sequence[SourceFile], wanted: Sequence[Path]) -> list[SourceFile]:
    """Return the files that `wanted` names: by their path, by a folder that holds them, or by the end of their path."""
    chosen: set[SourceFile] = set()
    for path in wanted:
        matching = [file for file in files if file.path.is_relative_to(path.resolve())]
        matching = matching or [file for file in files if file.path.parts[-len(path.parts) :] == path.parts]
        if not matching:
            raise BadInput(f"--file {path} names no converter, plugin or kernel; for your own, add --plugins")
        chosen.update(matching)
    return [file for file in files if file in chosen or not wanted]


def is_shared_helper(file: SourceFile) -> bool:
    """Return whether the file is one of the passes and graph helpers that all ops go through."""
    return file.path.is_relative_to(CONVERT) and not file.path.is_relative_to(CONVERT / "ops")


def _kernel_files(folder: Path) -> Iterator[Path]:
    for path in folder.iterdir():
        if path.suffix in _KERNEL_SUFFIXES and path.is_file() and not path.name.startswith("."):
            yield path
        elif path.is_dir() and not (path.name.startswith(".") or path.is_symlink() or (path / "pyvenv.cfg").exists()):
            yield from _kernel_files(path)


def _with_imports(first: Path, folder: Path) -> set[Path]:
    """Return `first` and the modules of the folder that it imports, directly or not. The record is never one."""
    found: set[Path] = set()
    pending = [first]
    while pending:
        path = pending.pop()
        if path not in found and path.is_relative_to(folder) and path.is_file() and path != folder / "op.py":
            found.add(path)
            for module in _imported(path, folder):
                pending += [module.with_name(f"{module.name}.py"), module / "__init__.py"]
    return found


def _imported(path: Path, folder: Path) -> Iterator[Path]:
    """Yield the place, less its suffix, at which each module that the file imports would be if it is in the folder."""
    try:
        tree = ast.parse(_read(path), path)
    except SyntaxError as error:
        raise BadInput(f"{path}:{error.lineno}: SyntaxError: {error.msg}") from None
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (folder.joinpath(*alias.name.split(".")) for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = path.parents[node.level - 1] if node.level else folder
            module = package.joinpath(*(node.module or "").split("."))
            yield module
            yield from (module / alias.name for alias in node.names)


def _read(path: Path) -> str:
    try:
        return importlib.util.decode_source(path.read_bytes()) if path.suffix == ".py" else path.read_text("utf-8")
    except (UnicodeDecodeError, SyntaxError) as error:
        raise BadInput(f"{path} is not text in UTF-8: {error}") from None
