"""Result files: JSON Lines with a header, a line for each check, and a last line once the run has finished."""

import dataclasses
import fcntl
import json
import math
import re
import secrets
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from conformance.archive import check_format
from conformance.errors import BadInput

FORMAT = 1
OUTCOMES = ("passed", "failed", "known", "unsupported", "not-run")

Key = tuple[str, str, str]
"""Case, target and check."""


@dataclass(slots=True)
class Result:
    """docs/formats.md describes the fields."""

    case: str
    definition: str
    op: str
    target: str
    check: str
    outcome: str
    dtype: str | None = None
    route: str | None = None
    execution: str | None = None
    symptom: str | None = None
    reason: str | None = None
    rule: str | None = None
    replay: str | None = None
    budget_used: float | None = None
    bias_used: float | None = None
    error_l2: float | None = None
    error_map: dict[str, Any] | None = None
    sampled: bool | None = None
    plan_bytes: int | None = None
    device_bytes: int | None = None
    latency_us: list[float] | None = None
    old_plan: str | None = None
    axes: str | None = None
    reproduction: str | None = None
    kernel_dtype: str | None = None
    reference_dtype: str | None = None
    engine_ops: int | None = None
    fallback_ops: int | None = None
    transposes: int | None = None

    @property
    def key(self) -> Key:
        return self.case, self.target, self.check

    def to_json(self) -> dict[str, Any]:
        return {name: value for name in _FIELDS if (value := getattr(self, name)) is not None}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Result":
        """Raises ValueError with the cause. Fields that a later release added are passed over."""
        known = {name: value for name, value in fields.items() if name in _FIELDS and value is not None}
        for name, value in known.items():
            if not _FIELDS[name](value):
                raise ValueError(f"{name} cannot be {json.dumps(value)[:60]}")
        if missing := [name for name in _REQUIRED if name not in known]:
            raise ValueError(f"{missing[0]} is missing")
        return cls(**known)


def _is_amount(value: Any) -> bool:
    return type(value) in (int, float) and 0 <= value < math.inf


_REQUIRED = ("case", "definition", "op", "target", "check", "outcome")
_FIELDS = {
    **{each.name: lambda value: type(value) is str for each in dataclasses.fields(Result)},
    **dict.fromkeys(("budget_used", "bias_used", "error_l2", "plan_bytes", "device_bytes"), _is_amount),
    **dict.fromkeys(("engine_ops", "fallback_ops", "transposes"), _is_amount),
    "outcome": lambda value: value in OUTCOMES,
    "sampled": lambda value: type(value) is bool,
    "error_map": lambda value: type(value) is dict,
    "latency_us": lambda value: type(value) is list and all(_is_amount(each) and each > 0 for each in value),
}


@dataclass
class Run:
    id: str
    started: str
    tier: str
    seed: int
    environment: dict[str, str | None]
    shard: str | None = None
    command: str = ""
    selection: str = ""
    """The options, other than tier and shard, that narrowed the run."""
    results: dict[Key, Result] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    """What the run has to say beside its results, such as rules that match nothing."""
    gaps: list[str] = field(default_factory=list)
    """Why the run is incomplete, if it is."""
    passed: bool | None = None
    """Whether it passed its gates, once a history has judged it."""
    promoted: str | None = None
    """When someone made it the baseline."""

    @property
    def gpu(self) -> str | None:
        return self.environment.get("gpu")

    def counts(self) -> Counter[str]:
        return Counter(result.outcome for result in self.results.values())

    def header(self) -> dict[str, Any]:
        names = ("started", "tier", "seed", "shard", "command", "selection", "environment")
        return {"format": FORMAT, "run": self.id, **{name: getattr(self, name) for name in names}}

    @classmethod
    def from_header(cls, header: dict[str, Any]) -> "Run":
        """Raises ValueError with the cause."""
        for name, kind in (("run", str), ("started", str), ("tier", str), ("seed", int), ("environment", dict)):
            if type(header.get(name)) is not kind:
                raise ValueError(f"{name} is missing, or is no {kind.__name__}")
        started = datetime.fromisoformat(header["started"])
        started = started.astimezone(UTC) if started.tzinfo else started.replace(tzinfo=UTC)
        environment = {name: None if value is None else str(value) for name, value in header["environment"].items()}
        shard = None if header.get("shard") is None else "{}/{}".format(*parse_shard(str(header["shard"])))
        command, selection = (str(header.get(name) or "") for name in ("command", "selection"))
        return cls(
            header["run"], timestamp(started), header["tier"], header["seed"], environment, shard, command, selection
        )


def fresh_id() -> str:
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def is_generated(run_id: str) -> bool:
    """Whether `fresh_id` made the name, and not a person."""
    return re.fullmatch(r"\d{8}-\d{6}-[0-9a-f]+", run_id) is not None


def timestamp(moment: datetime | None = None) -> str:
    return (moment or datetime.now(UTC)).isoformat(timespec="milliseconds")


def parse_shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise ValueError(f"a shard is I/N with I from 1 to N, not {text!r}")
    return int(index), int(count)


@dataclass(frozen=True)
class Places:
    """Where a run writes."""

    results: Path
    report: Path
    folder: Path
    """For reproductions, and what the search finds."""

    @classmethod
    def of(cls, name: str, results: Path | None, report: Path | None, others: Sequence[Path | None]) -> "Places":
        """None of them may be one of the `others`, which the run also uses."""
        path = results or Path(".conformance", name, "results.jsonl")
        report = report or (path.with_suffix(".html") if results else path.with_name("report.html"))
        named = [path.resolve(), report.resolve(), *{each.resolve() for each in others if each}]
        if report.is_dir() or len(set(named)) < len(named):
            raise BadInput("--results, --report and every other file that is named each need a file of their own")
        return cls(path, report, (path.with_name(f"{path.stem}-files") if results else path.parent).absolute())


class Writer:
    """Each line reaches the file at once, so a killed run keeps all that it had finished."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = path.open("a+b")
        except OSError as error:
            raise BadInput(f"cannot write results to {path}: {error.strerror}") from error
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise BadInput(f"another run is writing {path}; give each run a result file of its own") from None
        self._file.seek(0)
        if (start := self._file.read(10)) and start != b'{"format":':
            self.close()
            raise BadInput(f"{path} exists and is not a result file, so it will not be overwritten")

    def begin(self, run: Run) -> None:
        self._file.truncate(0)
        self._write(run.header())

    def resume(self) -> None:
        """Go on after the last whole result, dropping half a line or the mark of a finished run."""
        self._file.seek(0)
        whole = self._file.read().split(b"\n")[:-1]
        self._file.truncate(sum(len(line) + 1 for line in whole if not line.startswith(b'{"finished"')))

    def add(self, result: Result) -> None:
        self._write(result.to_json())

    def finish(self, run: Run) -> None:
        verdict = {name: value for name in ("passed", "promoted") if (value := getattr(run, name)) is not None}
        self._write({"finished": True, "notes": run.notes, **verdict})

    def close(self) -> None:
        self._file.close()

    def _write(self, line: dict[str, Any]) -> None:
        self._file.write(json.dumps(line, allow_nan=False).encode() + b"\n")
        self._file.flush()


def read(path: Path) -> Run:
    try:
        lines = [(n, line) for n, line in enumerate(path.read_bytes().splitlines(), 1) if line.strip()]
    except OSError as error:
        raise BadInput(f"cannot read the result file {path}: {error.strerror}") from error
    run, finished = None, False
    for number, line in lines:
        try:
            fields = json.loads(line)
        except ValueError:
            if run and number == lines[-1][0]:  # the run was killed in mid-line
                break
            fields = None
        try:
            if run is None:
                if not isinstance(fields, dict) or "format" not in fields:
                    raise ValueError("this is not a result file, whose first line is a header with a format")
                check_format(fields["format"], FORMAT, f"the result file {path}")
                run = Run.from_header(fields)
            elif not isinstance(fields, dict):
                raise ValueError("the line is not a JSON object")
            elif "format" in fields:
                raise ValueError("a second run starts here; pass result files one by one, not joined")
            elif finished := "case" not in fields:
                run.notes += map(str, fields.get("notes") or ())
                run.passed = fields["passed"] if type(fields.get("passed")) is bool else None
                run.promoted = fields["promoted"] if type(fields.get("promoted")) is str else None
            else:
                result = Result.from_json(fields)
                run.results[result.key] = result
        except (ValueError, TypeError) as error:
            raise BadInput(f"{path}:{number}: {error}") from None
    if run is None:
        raise BadInput(f"the result file {path} is empty")
    if not finished:
        run.gaps.append(f"shard {run.shard} did not finish" if run.shard else "the run did not finish")
    return run
