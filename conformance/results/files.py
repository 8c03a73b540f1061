"""Result files: JSON Lines with a header, a line for each check, and a last line with the verdict."""

import contextlib
import itertools
import json
import lzma
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import msgspec

from conformance.checks.result import Result
from conformance.errors import BadInput
from conformance.results.migration import result_of
from conformance.results.runs import FORMAT, Run
from conformance.system import limits, outputs
from conformance.system.archive import check_format
from conformance.system.outputs import kinds

COMPRESSED = ".xz"
_LONGEST_END = 2**22


@dataclass(frozen=True)
class Places:
    """The paths that a run writes to."""

    results: Path
    report: Path
    folder: Path
    """For reproductions, and for the cases that the search finds."""

    @classmethod
    def of(cls, name: str, results: Path | None, report: Path | None) -> "Places":
        """Fill in the defaults for the run called `name`."""
        if results and results.name and not outputs.is_stream(results):
            folder = results.absolute().with_name(f"{results.stem}-files")
            return cls(results, report or results.with_suffix(".html"), folder)
        folder = Path(".conformance", name)
        return cls(results or folder / "results.jsonl", report or folder / "report.html", folder.absolute())


class Writer:
    """Writes a result file, and locks it against other runs. Each line is flushed, so a killed run loses none."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file = outputs.open_log(path, kinds.RESULTS)
        self._is_stream = outputs.is_stream(path)

    def begin(self, run: Run) -> None:
        self._cut_at(0)
        self._write(run.header())

    def resume(self) -> None:
        """Continue after the last whole result. Drop a half-written line, or the last line of a run that ended."""
        self._file.seek(0)
        whole_lines = self._file.read().split(b"\n")[:-1]
        self._cut_at(sum(len(line) + 1 for line in whole_lines if not line.startswith(b'{"finished"')))

    def add(self, result: Result) -> None:
        self._write(result.to_json())

    def finish(self, run: Run, verdict: str | None = None) -> None:
        self._write(run.last_line(verdict))

    def close(self) -> None:
        self._file.close()

    def _write(self, fields: dict[str, Any]) -> None:
        data = json.dumps(fields, allow_nan=False).encode() + b"\n"
        with outputs.reporting_errors(self.path):
            end = 0 if self._is_stream else self._file.seek(0, os.SEEK_END)
            try:
                while data:
                    data = data[self._file.write(data) :]
            except OSError:
                self._cut_at(end)  # half a line would spoil the lines after it
                raise

    def _cut_at(self, size: int) -> None:
        if not self._is_stream:
            with outputs.reporting_errors(self.path):
                self._file.truncate(size)


def write(path: Path, run: Run, verdict: str) -> None:
    """Write a whole run atomically and durably. A name that ends in `.xz` gets a compressed file."""
    header, last_line = run.header(), run.last_line(verdict)
    is_compressed = path.suffix == COMPRESSED
    if is_compressed:  # so that `read_ends` need not unpack the whole file
        header["last_line"] = last_line
    lines = [header, *(run.results[key].to_json() for key in sorted(run.results)), last_line]
    data = "".join(json.dumps(line, allow_nan=False) + "\n" for line in lines).encode()
    outputs.write(path, kinds.RESULTS, lzma.compress(data, preset=3) if is_compressed else data, durable=True)


def read(path: Path) -> Run:
    """Read a result file of any version. A run that has no last line gets a gap."""
    with _opened(path) as file:
        limits.check_bytes(str(path), path.stat().st_size, limits.RESULTS_BYTES)
        first = file.readline(_LONGEST_END)
        if first.strip():
            _parse([first], path)  # refuses a file of another kind before the rest is read
        data = first + b"".join(itertools.islice(iter(lambda: file.read(2**20), b""), limits.RESULTS_BYTES >> 20))
    limits.check_bytes(f"unpacked, {path}", len(data), limits.RESULTS_BYTES)
    return _parse(data.splitlines(), path)


def read_ends(path: Path) -> Run | None:
    """Return the run without its results, or None if the file was cut off before the end of its first line."""
    with _opened(path) as file:
        first = file.readline(_LONGEST_END)
        header = _parse_line(first)
        if header is None and not first.endswith(b"\n") and b'{"format":'.startswith(first[:10]):
            return None
        if isinstance(header, dict) and "last_line" in header:
            last = json.dumps(header["last_line"]).encode()
        else:
            file.seek(max(file.seek(0, os.SEEK_END) - _LONGEST_END, len(first)))
            last = file.read().rstrip().rpartition(b"\n")[2]
    run = _parse([first, last], path)
    run.results.clear()
    return run


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[IO[bytes]]:
    try:
        with lzma.open(path) if path.suffix == COMPRESSED else path.open("rb") as file:
            yield file
    except (OSError, lzma.LZMAError, EOFError, RecursionError) as error:
        raise BadInput(f"cannot read the result file {path}: {getattr(error, 'strerror', None) or error}") from error


def _parse(all_lines: Sequence[bytes], path: Path) -> Run:
    lines = [(number, line) for number, line in enumerate(all_lines, 1) if line.strip()]
    if not lines:
        raise BadInput(f"the result file {path} is empty")
    results, last_line = {}, False
    try:
        number, header = lines[0][0], _parse_line(lines[0][1])
        if not isinstance(header, dict) or "format" not in header:
            raise ValueError("this is not a result file, whose first line is a header with a format")
        check_format(header["format"], FORMAT, f"the result file {path}")
        run = Run.from_lines(header, {})
        for number, line in lines[1:]:
            fields = _parse_line(line)
            if fields is None and number == lines[-1][0]:  # the run was killed in the middle of a line
                break
            if not isinstance(fields, dict):
                raise ValueError("the line is not a JSON object")
            if "format" in fields:
                raise ValueError("a second run starts here; pass result files one by one, not joined")
            if last_line := "case" not in fields:
                run = Run.from_lines(header, fields)
            else:
                result = result_of(fields)
                results[result.key] = result
    except (ValueError, msgspec.ValidationError) as error:
        raise BadInput(f"{path}:{number}: {error}") from None
    except RecursionError:
        raise BadInput(f"{path}:{number}: the line is nested too deeply to be part of a result file") from None
    run.results = results
    if not last_line:
        run.gaps.append(f"shard {run.shard} did not finish" if run.shard else "the run did not finish")
    return run


def _parse_line(line: bytes) -> Any:
    """Return None if the line is not valid JSON."""
    try:
        return json.loads(line)
    except ValueError:
        return None
