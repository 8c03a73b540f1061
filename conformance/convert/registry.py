"""The table of converters and passes, by op and by route, and the messages about mistakes in a user's own."""

import difflib
import importlib
import inspect
import pkgutil
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from conformance.convert import kinds as op_kinds
from conformance.convert.graph import Graph
from conformance.convert.term import Term
from conformance.errors import BadInput, Crash
from conformance.program.model import Node, Program
from conformance.system import paths
from conformance.system.folders import Folder

Converter = Callable[[Graph, Node], Term | Sequence[Term]]
Pass = Callable[[Program], None]
C = TypeVar("C", bound=Converter)
P = TypeVar("P", bound=Pass)

_CONVERTERS: dict[tuple[str, str], Converter] = {}
_REGISTERED_AT: dict[tuple[str, str], tuple[Path, int]] = {}
"""The file and line at which each converter was registered."""
_REPLACEMENTS: list[str] = []
_ROUTES = ("lowered", "plugin")
_PASSES: list[tuple[str, Pass]] = []
_SERVED_OPS: dict[Pass, str] = {}
_REASONS = {
    "pylayer": "it calls Python",
    **dict.fromkeys(op_kinds.RANDOM, "it draws random numbers, and no engine can draw Paddle's. Make them an input"),
    **dict.fromkeys(op_kinds.TRAINING, "it is for training. Call eval() on the model, and save it without its loss"),
}


def converter(*kinds: str, route: str = "lowered") -> Callable[[C], C]:
    """Register a function that writes a Paddle op into the graph and returns its results.

    It may leave out trailing results that only training uses. Each result is cast to the engine's dtype.
    A converter in a user's plugin folder replaces ours for the same op and route.
    """
    if not kinds or not all(isinstance(kind, str) for kind in kinds):
        raise BadInput('@converter needs the names of ops, as in @converter("relu")')
    for kind in kinds:
        if (plain := kind.rpartition(".")[2].rstrip("_")) != kind:
            raise BadInput(f"name the op {plain!r}, not {kind!r}: with no dialect, and with no trailing underscore")
    _check_route(route)
    place = _calling_place()

    def register(function: C) -> C:
        for key in ((kind, route) for kind in kinds):
            if key in _CONVERTERS and not _is_ours(place[0]):
                earlier = "the built-in one" if _is_ours(_REGISTERED_AT[key][0]) else f"the one at {_where(key)}"
                _REPLACEMENTS.append(f"the converter of {key[0]} at {place[0]}:{place[1]} replaces {earlier}")
            elif key in _CONVERTERS and not _is_ours(_REGISTERED_AT[key][0]):  # the user's was imported first
                _REPLACEMENTS.append(f"the converter of {key[0]} at {_where(key)} replaces the built-in one")
                continue
            _CONVERTERS[key] = function
            _REGISTERED_AT[key] = place
        return function

    return register


def rewrite(route: str, serves: str | None = None) -> Callable[[P], P]:
    """Register a pass, which edits the program in place before it is converted on `route`.

    A pass that `serves` the converter of one op is dropped if that op is mapped to a compiled plugin.
    """
    _check_route(route)

    def register(function: P) -> P:
        _PASSES.append((route, function))
        if serves:
            _SERVED_OPS[function] = serves
        return function

    return register


def replace_plugin_route(kind: str, convert: Converter, place: tuple[Path, int]) -> None:
    """Make `convert` the op's converter on the plugin route. It gets the op as Paddle saved it."""
    _CONVERTERS[kind, "plugin"] = convert
    _REGISTERED_AT[kind, "plugin"] = place
    _PASSES[:] = [(route, apply) for route, apply in _PASSES if _SERVED_OPS.get(apply) != kind]


def load(folders: Iterable[Folder]) -> None:
    """Register our own converters, and then those in the plugin folders."""
    _import_builtin_converters()
    for folder in folders:
        folder.load("convert")


def replacements() -> list[str]:
    """Return a sentence for each converter that a user's has replaced."""
    return list(_REPLACEMENTS)


def registered_in(folder: Path) -> list[tuple[str | None, str]]:
    """Return the op and the route of each converter and pass from this folder. A pass need not serve one op."""
    found: list[tuple[str | None, str]] = [
        key for key, (file, _) in _REGISTERED_AT.items() if file.is_relative_to(folder)
    ]
    own = [(route, apply) for route, apply in _PASSES if Path(inspect.getfile(apply)).is_relative_to(folder)]
    return found + [(_SERVED_OPS.get(apply), route) for route, apply in own]


def passes(route: str) -> list[Pass]:
    return [apply for on, apply in _PASSES if on == route]


def converters(route: str = "lowered") -> dict[str, Converter]:
    """Return the converter of each op. On the `plugin` route, the ops that have no plugin are lowered."""
    _import_builtin_converters()
    return {kind: function for on in ("lowered", route) for (kind, at), function in _CONVERTERS.items() if at == on}


def checked(returned: object, convert: Converter) -> Sequence[Term]:
    """Return a converter's results as a list, or say which converter returned something else."""
    results: list[Any] = (
        list(returned) if isinstance(returned, Iterable) and not isinstance(returned, str) else [returned]
    )
    if results and all(isinstance(result, Term) for result in results):
        return results
    code = getattr(convert, "__code__", None)
    name = f"{code.co_filename}:{code.co_firstlineno}: the converter {code.co_name}" if code else repr(convert)
    problem = "returned nothing; is a `return` missing?" if returned is None else f"returned {returned!r:.80}."
    raise Crash(f"{name} {problem} It must return a Term, or a list of them", ["TypeError"])


def why_no_converter(kind: str, route: str) -> str:
    if kind in _REASONS:
        return _REASONS[kind]
    if (kind, "plugin") in _CONVERTERS:
        return f"its converter at {_where((kind, 'plugin'))} is only for the plugin route, and this case is {route}"
    if key := misspelt(kind):
        return f"there is no converter (the one at {_where(key)} is registered as {key[0]!r})"
    return "there is no converter"


def misspelt(kind: str) -> tuple[str, str] | None:
    """Return the op and the route of a user's converter whose name is nearly that of this op."""
    users = {key[0]: key for key, (file, _) in _REGISTERED_AT.items() if not _is_ours(file) and key[0] != kind}
    return next((users[name] for name in difflib.get_close_matches(kind, users, 1, cutoff=0.75)), None)


def _check_route(route: str) -> None:
    if route not in _ROUTES:
        raise BadInput(f"unknown route {route!r}; choose from {', '.join(_ROUTES)}")


@cache
def _import_builtin_converters() -> None:
    for module in pkgutil.iter_modules([Path(__file__).with_name("ops")]):
        importlib.import_module(f"{__package__}.ops.{module.name}")


def _calling_place() -> tuple[Path, int]:
    """Return the file and line that registers a converter, looking through helpers such as `through_generic`."""
    frame = inspect.currentframe()
    assert frame is not None
    while frame.f_back and Path(frame.f_code.co_filename).parent == Path(__file__).parent:
        frame = frame.f_back
    return Path(frame.f_code.co_filename), frame.f_lineno


def _is_ours(file: Path) -> bool:
    return file.is_relative_to(Path(__file__).parent) or file.is_relative_to(paths.PLUGINS)


def _where(key: tuple[str, str]) -> str:
    return "{}:{}".format(*_REGISTERED_AT[key])
