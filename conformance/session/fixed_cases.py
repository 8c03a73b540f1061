"""Reads and writes fixed cases in YAML files: failures that were found or reduced, and cases that people add."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from conformance import archive, limits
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


def of_config(config: Config, note: str) -> bytes:
    """Return a file that holds `config` as its only case."""
    return _file_of({"op": config.op.name, "values": dict(config.values), "note": note})


def of_graph(name: str, dtype: str, subject: ProgramSubject, note: str) -> dict[str, bytes]:
    """Return a file whose only case is the program, and the file beside it with its weights and inputs."""
    return {
        "regressions.yaml": _file_of({"graph": f"{name}.graph", "dtype": dtype, "note": note}),
        f"{name}.graph": Reference.of_subject(subject).pack(compress=True),
    }


def _load_graph(entry: Entry) -> Config:
    fields = entry.fields(["graph", "dtype"], ["note"])
    file = entry.path.parent / fields["graph"].text()
    with archive.reading(f"{entry.where}: {file}"):
        subject = Reference.unpack(limits.read(file, limits.MODEL_BYTES), f"{entry.where}: {file}").subject
    return ids.fixed_config(re.sub(r"\W", "_", file.stem), fields["dtype"].text(DTYPES), subject)


def _file_of(case: Mapping[str, Any]) -> bytes:
    return yaml.safe_dump({"format": FORMAT, "cases": [case]}, sort_keys=False, default_flow_style=None).encode()


def _parse_axis_value(axis: str, entry: Entry) -> Any:
    if axis == "dtype":
        return entry.text(DTYPES)
    try:
        return _lists_to_tuples(yaml.safe_load(yaml.serialize(entry.node)))
    except yaml.YAMLError:
        raise entry.error("expected a number, a word or a list of them") from None


def _lists_to_tuples(value: Any) -> Any:
    return tuple(map(_lists_to_tuples, value)) if isinstance(value, list) else value
