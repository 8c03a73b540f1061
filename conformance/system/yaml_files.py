"""Reads the YAML files that people write, so that every mistake is reported with its line."""

import contextlib
import difflib
import math
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

import yaml

from conformance.errors import BadInput
from conformance.system import limits
from conformance.system.archive import check_format


@dataclass(frozen=True)
class Entry:
    """A node of a YAML file. Scalars stay strings, so version 1.10 never becomes 1.1."""

    path: Path
    node: yaml.Node

    @property
    def where(self) -> str:
        return f"{self.path}:{self.node.start_mark.line + 1}"

    def error(self, message: str) -> BadInput:
        return BadInput(f"{self.where}: {message}")

    def text(self, choices: Collection[str] | None = None) -> str:
        """Return the node's single value. If there are `choices`, it must be one of them."""
        if not isinstance(self.node, yaml.ScalarNode) or not self.node.value.strip():
            raise self.error("expected one value here, and not an empty one, a list or a mapping")
        value = self.node.value.strip()
        if choices is not None and value not in choices:
            similar = difflib.get_close_matches(value, choices, 1)
            hint = f"did you mean {similar[0]!r}?" if similar else f"choose from {', '.join(choices)}"
            raise self.error(f"{value!r} is not known here; {hint}")
        return value

    def flag(self) -> bool:
        """Return the node's truth value, in any of YAML's spellings."""
        if (value := yaml.SafeLoader.bool_values.get(self.text().lower())) is None:
            raise self.error(f"expected true or false, not {self.text()!r}")
        return bool(value)

    def number(self, above: float, example: str) -> float:
        """Return the node's value, which must be a finite number above `above`."""
        with contextlib.suppress(ValueError):
            if above < (value := float(self.text())) < math.inf:
                return value
        raise self.error(f"expected a number above {above:g}, such as {example}, not {self.text()!r}")

    def texts(self, choices: Collection[str] | None = None) -> tuple[str, ...]:
        """Return the values of a node that is either a single value or a list of them."""
        items = self.items() if isinstance(self.node, yaml.SequenceNode) else [self]
        if not items:
            raise self.error("the list is empty")
        return tuple(item.text(choices) for item in items)

    def items(self) -> list["Entry"]:
        """Return the items of a list. An empty value counts as an empty list."""
        if not isinstance(self.node, yaml.SequenceNode) and self.node.value != "":
            raise self.error("expected a list, with each item after '- '")
        return [Entry(self.path, item) for item in self.node.value]

    def fields(self, required: Collection[str] = (), optional: Collection[str] | None = None) -> dict[str, "Entry"]:
        """Return the values of a mapping by key. If `optional` is None, any key beyond `required` is allowed."""
        if not isinstance(self.node, yaml.MappingNode):
            raise self.error("expected 'key: value' lines")
        allowed_keys = None if optional is None else [*required, *optional]
        entries: dict[str, Entry] = {}
        for key_node, value_node in self.node.value:
            key = Entry(self.path, key_node)
            name = key.text(allowed_keys)
            if name in entries:
                raise key.error(f"{name!r} is given twice")
            entries[name] = Entry(self.path, value_node)
        if missing := [name for name in required if name not in entries]:
            raise self.error(f"{missing[0]!r} is missing")
        return entries


def read_entries(path: Path, key: str, newest: int) -> list[Entry]:
    """Return the items of the list under `key`. The file must also state its `format`, which is at most `newest`."""
    root = _parse_yaml(path)
    if root is None:
        raise BadInput(f"{path}:1: the file is empty; it needs 'format: {newest}' and '{key}:'")
    document = Entry(path, root)
    format_entry = document.fields(["format"])["format"]
    version = format_entry.text()
    check_format(int(version) if version.isdecimal() else version, newest, f"{format_entry.where}: the file")
    return document.fields(["format", key], [])[key].items()


def _parse_yaml(path: Path) -> yaml.Node | None:
    """Return the file's root node, or None if the file is empty."""
    content = limits.read(path, limits.TEXT_BYTES)
    try:
        return yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        message = f"{path}:{line}: not valid YAML: {error.problem}"
        if "alias" in str(error) or "block scalar" in str(error):
            message += "; a value that starts with * or > needs quotes"
        raise BadInput(message) from None
    except RecursionError:
        raise BadInput(f"{path}: the file is nested too deeply") from None
    except yaml.reader.ReaderError as error:
        line = content[: error.position].count(b"\n") + 1
        raise BadInput(f"{path}:{line}: not plain text in UTF-8 ({error.reason})") from None
