"""What a plugin folder's `compiled.py` holds: how Paddle's ops map to compiled plugins, and the libraries' names."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from conformance.cases.record import Op
from conformance.errors import BadInput
from conformance.precision import DTYPES, Shape
from conformance.system.folders import Folder

__all__ = ["OwnOutputs", "PluginMapping", "maps"]

Describe = Callable[[Any, Any], tuple[Any, ...]]


class OwnOutputs(NamedTuple):
    """The outputs of a plugin that does not give the op's results as they are."""

    types: Sequence[tuple[str, Shape]]
    """The dtype and the shape of each, with -1 for a dynamic extent. Any float is of the engine's dtype."""
    to_results: Callable[..., Sequence[Any]]
    """Takes the plugin's outputs, and returns the op's results, as a converter does."""


@dataclass(frozen=True)
class PluginMapping:
    """The `maps` decorator creates one, and describes the fields."""

    op: str
    plugin: str
    version: str
    namespace: str
    dtypes: Sequence[str]
    claims: Callable[..., bool] | None
    outputs: int
    describe: Describe

    @property
    def where(self) -> str:
        return f"{self.describe.__code__.co_filename}:{self.describe.__code__.co_firstlineno}"

    @property
    def claimed_axes(self) -> list[str]:
        return list(inspect.signature(self.claims).parameters) if self.claims else []

    def takes(self, values: Mapping[str, Any]) -> bool:
        """Return whether the plugin claims the case that has these axis values."""
        if values["dtype"] not in self.dtypes:
            return False
        try:
            return self.claims is None or bool(self.claims(*(values[axis] for axis in self.claimed_axes)))
        except Exception as error:
            raise BadInput(f"{self.where}: `claims` raised {type(error).__name__}: {error}") from error


def maps(
    op: str | Op,
    plugin: str,
    *,
    version: str = "1",
    namespace: str = "",
    dtypes: Sequence[str] = ("fp32", "fp16"),
    claims: Callable[..., bool] | None = None,
    outputs: int = 1,
) -> Callable[[Describe], PluginMapping]:
    """Return a decorator for a function that says how the Paddle op `op` becomes a node of a compiled plugin.

    The function takes the graph and the op's node, as a converter does. It returns the plugin's inputs and its fields.
    It may also return a dict from values of the node to their shapes at the plugin, where those differ from Paddle's,
    or else `OwnOutputs`.
    `op` is a record or its name, or the name of an op in a saved program. The record may be a pattern of several ops.
    `dtypes` are those that the plugin supports.
    `claims` takes axis values, by the names of its parameters, and returns whether the plugin supports the case.
    `outputs` is the number of the op's results that the plugin gives. The later ones may serve only training.
    The plugin of a pattern gives all.
    """
    name = op.name if isinstance(op, Op) else op
    if not isinstance(name, str):
        raise BadInput("`maps` takes one name or record. For several ops, write a record with `pattern=True` in op.py")
    if unknown := sorted(set(dtypes) - set(DTYPES)):
        raise BadInput(f"unknown dtype {unknown[0]!r}; choose from {', '.join(DTYPES)}")

    def make_mapping(describe: Describe) -> PluginMapping:
        return PluginMapping(name, plugin, str(version), namespace, tuple(dtypes), claims, outputs, describe)

    return make_mapping


@cache
def mappings(folders: tuple[Folder, ...]) -> list[PluginMapping]:
    modules = filter(None, (folder.load("compiled") for folder in folders))
    return [value for module in modules for value in vars(module).values() if isinstance(value, PluginMapping)]


def mapping_of(folders: tuple[Folder, ...], *names: str | None) -> PluginMapping | None:
    """Return the mapping of the op that has one of these names. A later folder's replaces an earlier one's."""
    return next((mapping for mapping in reversed(mappings(folders)) if mapping.op in names), None)


def libraries(folders: Iterable[Folder], variable: str, given: Iterable[str | Path]) -> tuple[Path, ...]:
    """Return the libraries that the user has `given`, and those that the folders list in `variable`.

    A given library replaces a folder's of the same file name, so that another build of it can be tried.
    """
    found = {}
    for folder in folders:
        listed = getattr(folder.load("compiled"), variable, ())
        for name in [listed] if isinstance(listed, str | Path) else listed:
            found[(folder.path / name).resolve()] = Path(name).name
    named = [Path(path).resolve() for path in given]
    for path in named:
        if not path.is_file():
            raise BadInput(f"the library {path} does not exist")
    kept = [path for path, name in found.items() if name not in {each.name for each in named}]
    return tuple(dict.fromkeys([*kept, *named]))
