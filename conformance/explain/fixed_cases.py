"""Reads and writes fixed cases in YAML files: failures that were found or reduced, and cases that people add."""

import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from conformance.cases.graphs.subjects import FixedGraph
from conformance.cases.ops import OpSubject
from conformance.cases.point import FedProgram
from conformance.cases.record import Op
from conformance.precision import DTYPES
from conformance.reference.data import Reference
from conformance.system import archive, limits
from conformance.system.yaml_files import Entry, read_entries

FORMAT = 1


def load(files: Iterable[Path], records: Mapping[str, Op]) -> Iterator[OpSubject | FixedGraph]:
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
            yield OpSubject(record, record.id_of(values), values)


def of_op(subject: OpSubject, note: str) -> bytes:
    """Return a file that holds the subject as its only case."""
    return _file_of({"op": subject.name, "values": dict(subject.axes), "note": note})


def of_graph(name: str, dtype: str, subject: FedProgram, note: str) -> dict[str, bytes]:
    """Return a file whose only case is the program, and the file beside it with its weights and inputs."""
    return {
        "regressions.yaml": _file_of({"graph": f"{name}.graph", "dtype": dtype, "note": note}),
        f"{name}.graph": Reference.of_saved(subject).pack(compress=True),
    }


def _load_graph(entry: Entry) -> FixedGraph:
    fields = entry.fields(["graph", "dtype"], ["note"])
    file = entry.path.parent / fields["graph"].text()
    with archive.reading(f"{entry.where}: {file}"):
        subject = Reference.unpack(limits.read(file, limits.MODEL_BYTES), f"{entry.where}: {file}").saved
    return FixedGraph(re.sub(r"\W", "_", file.stem), fields["dtype"].text(DTYPES), subject)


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
