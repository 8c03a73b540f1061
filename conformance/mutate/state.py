"""The state file: JSON Lines, with a header that says what is being run, and a line for each mutant that is decided."""

import dataclasses
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from conformance.errors import BadInput, FatalError
from conformance.mutate.mutant import OUTCOMES, Fate, Mutant
from conformance.system import outputs
from conformance.system.archive import check_format
from conformance.system.outputs import kinds

FORMAT = 1
_DIFFERENCES = {
    "seed": "it has another seed",
    "code": "the code has changed",
    "mutants": "it has other mutants to draw from",
    "cases": "it has other cases",
    "machine": "it ran with another GPU or another TensorRT",
}
"""The fields of the header, each with what it means when a resumed run's differs."""


class State:
    """An open state file, locked against other runs. Each line is written whole, so a killed run loses none."""

    def __init__(self, path: Path) -> None:
        self.path = path
        if outputs.is_stream(path):
            raise BadInput(f"--state needs a file, and {path} is a stream")
        self._file = outputs.open_log(path, kinds.MUTATION)

    def begin(self, header: Mapping[str, Any]) -> None:
        self._file.truncate(0)
        self._write({"kind": "mutation", "format": FORMAT, **header})

    def resume(self, header: Mapping[str, Any]) -> dict[str, Fate]:
        """Return the fates so far, by mutant id. If there are none, the run simply begins."""
        self._file.seek(0)
        lines = self._file.read().split(b"\n")[:-1]  # what follows the last line break was cut off by a kill
        if len(lines) < 2:
            self.begin(header)
            return {}
        names = [field.name for field in dataclasses.fields(Fate)]
        try:
            stored, *entries = map(json.loads, lines)
            check_format(stored["format"], FORMAT, str(self.path))
            fates = {entry["id"]: Fate(**{name: entry[name] for name in names}) for entry in entries}
            if any(fate.outcome not in OUTCOMES for fate in fates.values()):
                raise ValueError("an outcome is unknown")
        except (ValueError, KeyError, TypeError) as error:
            raise BadInput(f"{self.path} is damaged ({error}); run again without --resume") from None
        for name, difference in _DIFFERENCES.items():
            if stored.get(name) != header[name]:
                raise BadInput(f"{self.path} cannot be resumed: {difference}")
        self._file.truncate(sum(len(line) + 1 for line in lines))
        return fates

    def add(self, mutant: Mutant, fate: Fate) -> None:
        place = {"id": mutant.id, "kind": mutant.file.kind, "line": mutant.line}
        self._write({**place, **mutant.key._asdict(), **dataclasses.asdict(fate)})

    def close(self) -> None:
        self._file.close()

    def _write(self, fields: Mapping[str, Any]) -> None:
        line = json.dumps(fields).encode() + b"\n"
        try:
            while line:
                line = line[self._file.write(line) :]
        except OSError as error:
            raise FatalError(f"cannot write {self.path}: {error.strerror}") from error
