"""Reads and writes fixed cases in YAML files: failures that were found or reduced, and cases that people add."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from conformance import archive, paths
from conformance.graphs import ids
from conformance.matrix.case import Config, ProgramSubject
from conformance.matrix.record import Op
from conformance.precision import DTYPES
from conformance.reference.data import Reference
from conformance.results.rulefile import Entry, read_entries

FORMAT = 1


def load(files: Iterable[Path], records: Mapping[str, Op]) -> Iterator[Config]:
    """Yield the cases in the files. An axis that an entry leaves out takes its first value."""
    for path in files:
        for entry in read_entries(path, "cases", FORMAT):
            if "graph" in entry.fields():
                yield _load_graph(entry)
                continue
            fields = entry.fields(["op", "values"], ["note"])
            record = records[fields["op"].text(records)]
            values = {axis: axis_values[0] for axis, axis_values in record.axes.items()}
            for axis, value_entry in fields["values"].fields([], record.axes).items():
                values[axis] = _parse_axis_value(axis, value_entry)
            yield Config(record, record.id_of(values), values, "pr")


def write(path: Path, config: Config, note: str) -> None:
    """Write a file that holds `config` as its only case."""
    _write_one(path, {"op": config.op.name, "values": dict(config.values), "note": note})


def write_graph(path: Path, name: str, dtype: str, subject: ProgramSubject, note: str) -> None:
    """Write a file whose only case is the program, which is saved beside it with its weights and inputs."""
    paths.write(path.with_name(f"{name}.graph"), Reference.of_subject(subject).pack(compress=True))
    _write_one(path, {"graph": f"{name}.graph", "dtype": dtype, "note": note})


def _load_graph(entry: Entry) -> Config:
    fields = entry.fields(["graph", "dtype"], ["note"])
    file = entry.path.parent / fields["graph"].text()
    with archive.reading(f"{entry.where}: {file}"):
        subject = Reference.unpack(file.read_bytes(), f"{entry.where}: {file}").subject
    return ids.fixed_config(re.sub(r"\W", "_", file.stem), fields["dtype"].text(DTYPES), subject)


def _write_one(path: Path, case: Mapping[str, Any]) -> None:
    text = yaml.safe_dump({"format": FORMAT, "cases": [case]}, sort_keys=False, default_flow_style=None)
    paths.write(path, text.encode())


def _parse_axis_value(axis: str, entry: Entry) -> Any:
    if axis == "dtype":
        return entry.text(DTYPES)
    try:
        return _lists_to_tuples(yaml.safe_load(yaml.serialize(entry.node)))
    except yaml.YAMLError:
        raise entry.error("expected a number, a word or a list of them") from None


def _lists_to_tuples(value: Any) -> Any:
    return tuple(map(_lists_to_tuples, value)) if isinstance(value, list) else value
