"""Hashes what code computes. The hashes ignore comments and formatting, and are the same on every Python version."""

import ast
import dis
import hashlib
import inspect
import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from types import CodeType, FunctionType
from typing import Any

from conformance.cases import setup, values
from conformance.cases.specialize import names_in, specialized
from conformance.cases.values import Values

_IGNORED_AST_FIELDS = ("decorator_list", "annotation", "returns", "type_comment", "type_params", "ctx", "kind")

_UNCHANGED_SHARED_CODE = "e37db0743b9e33e6"
"""The fingerprint of the code in `setup` and `values` that all records call.

Any edit to that code changes the definition of every case, and so restarts its history. If an edit leaves all
existing cases as they were, put the new fingerprint here to keep their histories.
"""


class AxisNames(list[str]):
    """In a record's closure, the axes that it passes as keyword arguments to the function `call` in it."""


@dataclass
class _Walk:
    """The state of one fingerprint."""

    known: Mapping[str, Any]
    """The axes whose values are written into the code."""
    setups: set[str] = field(default_factory=lambda: {"case"})
    """The names under which the code holds the case."""
    takes_axes: list[Any] = field(default_factory=list)
    """The functions that get axes as arguments."""
    seen: set[FunctionType] = field(default_factory=set)


def fingerprint(*things: Any, known: Mapping[str, Any] | None = None) -> str:
    """Hash plain data and functions, with the helpers and constants that they use from their module or from `ops`.

    With `known`, the first of `things` is a record's function. It is hashed as it reads with those axis values.
    """
    walk = _Walk(known or {})
    if known:
        walk.setups.update(list(inspect.signature(things[0]).parameters)[:1])
    return hashlib.sha256(repr(_describe(things, walk)).encode()).hexdigest()[:16]


@cache
def shared_code_changes() -> tuple[str, ...]:
    """Return the fingerprint of the code that all records call if that code has changed, or else an empty tuple.

    The result is part of the definition of every case that has a record.
    """
    current = fingerprint(*(source_fingerprint(inspect.getsource(module)) for module in (setup, values)))
    return () if current == _UNCHANGED_SHARED_CODE else (current,)


def source_fingerprint(source: str | bytes, with_axes: bool = False) -> str:
    """Hash a whole Python file, except for its docstrings and, unless asked, the axes that `@op(...)` declares."""

    def describe(node: Any) -> Any:
        if isinstance(node, list):
            kept = (item for item in node if not _is_docstring(item) and (with_axes or not _is_op_decorator(item)))
            return list(map(describe, kept))
        if not isinstance(node, ast.AST):
            return repr(node)
        fields = [
            value
            for name, value in ast.iter_fields(node)
            if name == "decorator_list" or name not in _IGNORED_AST_FIELDS
        ]
        return type(node).__name__, [describe(value) for value in fields]

    return hashlib.sha256(repr(describe(ast.parse(source))).encode()).hexdigest()[:16]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)


def _is_op_decorator(node: Any) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == "op"


def _describe(value: Any, walk: _Walk) -> Any:
    """Return nested lists and tuples whose `repr` identifies the value."""
    if callable(value):
        unwrapped = inspect.unwrap(value)
        if isinstance(unwrapped, FunctionType):
            return _describe_function(unwrapped, walk)
    if isinstance(value, type):
        methods = [member for member in vars(value).values() if isinstance(member, FunctionType)]
        if methods:
            # Generated methods, such as those of a dataclass, have no source to read.
            with_source = [method for method in methods if method.__code__.co_filename != "<string>"]
            return [_describe_function(method, walk) for method in with_source]
    if isinstance(value, dict):
        return [(key, _describe(item, walk)) for key, item in value.items()]
    if isinstance(value, AxisNames):
        return [repr(axis) for axis in value if axis not in walk.known]
    if isinstance(value, list | tuple):
        return [_describe(item, walk) for item in value]
    if isinstance(value, set | frozenset):
        return sorted(map(repr, value))
    text = repr(value)
    if text.startswith("<"):  # such a text may hold an address or a path, which differ between hosts
        return type(value).__name__
    return text


def _describe_function(function: FunctionType, walk: _Walk) -> Any:
    """Describe the function's syntax tree, the helpers and constants that it uses, and its `Values` defaults."""
    if function in walk.seen:
        return function.__name__
    walk.seen.add(function)
    tree = _syntax_tree(function)
    closure = inspect.getclosurevars(function).nonlocals
    scope = {**function.__globals__, **closure}
    used_names = {*_global_names_read(function.__code__), *closure} & scope.keys()
    if walk.known:
        whole_tree = tree
        tree = specialized(tree, walk.known, walk.setups, any(each is function for each in walk.takes_axes))
        used_names -= names_in(whole_tree) - names_in(tree)
        if any(isinstance(value, AxisNames) for value in closure.values()):
            walk.takes_axes.append(closure.get("call"))
    dependencies = {
        name: scope[name]
        for name in sorted(used_names)
        if name in closure or _is_hashed(scope[name], function.__module__)
    }
    defaults = [default for default in function.__defaults__ or () if isinstance(default, Values)]
    described = _describe_tree(tree) if walk.known else _describe_whole_tree(tree)
    return described, _describe(dependencies, walk), *map(repr, defaults)


@cache
def _global_names_read(code: CodeType) -> frozenset[str]:
    """Return the global names that the code reads, including those in its nested functions."""
    own = frozenset(each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL")
    return own.union(*(_global_names_read(each) for each in code.co_consts if isinstance(each, CodeType)))


def _is_hashed(value: Any, module: str) -> bool:
    """Return whether a global that `module` reads is hashed. Data always is, and code if from `module` or `ops`."""
    if not callable(value) or isinstance(value, Values):
        return True
    defining_module = getattr(value, "__module__", None) or ""
    return defining_module == module or defining_module.startswith("conformance.ops.")


@cache
def _lambdas_in(source: str) -> list[ast.Lambda]:
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Lambda)]


@cache
def _syntax_tree(function: FunctionType) -> ast.AST:
    """Return the function's syntax tree, without its decorators, return annotation and docstring."""
    if function.__name__ == "<lambda>":
        # A lambda's line is seldom a whole statement. So parse the whole file, and take all lambdas on that line.
        file_lines, _ = inspect.findsource(function)
        lambdas = _lambdas_in("".join(file_lines))
        return ast.Tuple([node for node in lambdas if node.lineno == function.__code__.co_firstlineno])
    node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(node, ast.FunctionDef)
    node.decorator_list = []
    node.returns = None
    if ast.get_docstring(node) is not None:
        del node.body[0]
    return node


def _describe_tree(node: Any) -> Any:
    if isinstance(node, ast.AST):
        fields = [value for name, value in ast.iter_fields(node) if name not in _IGNORED_AST_FIELDS]
        return type(node).__name__, [_describe_tree(value) for value in fields]
    if isinstance(node, list):
        return [_describe_tree(item) for item in node]
    return repr(node)


_describe_whole_tree = cache(_describe_tree)  # every variant of every record has the same few functions
