"""A hash of what a function computes, the same on every Python version."""

import ast
import hashlib
import inspect
import textwrap
from types import FunctionType
from typing import Any

_IGNORED = ("decorator_list", "annotation", "returns", "type_comment", "type_params", "ctx", "kind")


def fingerprint(*things: Any) -> str:
    """Covers plain data, and functions with the helpers and constants of their own module that they use."""
    return hashlib.sha256(repr(_describe(things, set())).encode()).hexdigest()[:16]


def _describe(thing: Any, seen: set[FunctionType]) -> Any:
    if isinstance(thing, FunctionType):
        return _function(thing, seen)
    if isinstance(thing, dict):
        return [(key, _describe(value, seen)) for key, value in thing.items()]
    if isinstance(thing, list | tuple):
        return [_describe(item, seen) for item in thing]
    if isinstance(thing, set | frozenset):
        return sorted(map(repr, thing))
    text = repr(thing)
    return type(thing).__name__ if text.startswith("<") else text  # addresses and paths differ between hosts


def _function(function: FunctionType, seen: set[FunctionType]) -> Any:
    if function in seen:
        return function.__name__
    seen.add(function)
    tree = _tree(function)
    scope = {**function.__globals__, **inspect.getclosurevars(function).nonlocals}
    names = sorted({node.id for node in ast.walk(tree) if isinstance(node, ast.Name)} & scope.keys())
    local = [n for n in names if not callable(scope[n]) or getattr(scope[n], "__module__", "") == function.__module__]
    return _dump(tree), _describe({name: scope[name] for name in local}, seen)


def _tree(function: FunctionType) -> ast.AST:
    if function.__name__ == "<lambda>":  # its line is seldom a statement, so find it in the whole file
        module = ast.parse("".join(inspect.findsource(function)[0]))
        line = function.__code__.co_firstlineno
        return ast.Tuple([node for node in ast.walk(module) if isinstance(node, ast.Lambda) and node.lineno == line])
    node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    assert isinstance(node, ast.FunctionDef)
    node.decorator_list, node.returns = [], None
    if ast.get_docstring(node) is not None:
        del node.body[0]
    return node


def _dump(node: Any) -> Any:
    if isinstance(node, ast.AST):
        return type(node).__name__, [_dump(value) for name, value in ast.iter_fields(node) if name not in _IGNORED]
    return [_dump(item) for item in node] if isinstance(node, list) else repr(node)
