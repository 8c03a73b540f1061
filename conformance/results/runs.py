"""A whole run, and the first and last lines of its result file. docs/formats.md describes the fields."""

import re
import secrets
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import msgspec

from conformance.checks.result import Key, Result

FORMAT = 2
"""Version 2 added the verdict, the outcome `inconclusive`, and a last line for runs that did not finish."""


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
    """Remarks on the run as a whole, such as rules that match nothing."""
    gaps: list[str] = field(default_factory=list)
    """Why the run is incomplete, if it is."""
    passed: bool | None = None
    """Whether the run passed its regression gates. It is None until a history has applied them."""
    promoted: str | None = None
    """The time at which someone made the run the baseline."""
    require_gpu: bool = False
    stopped_at_failure: bool = False
    """Whether the run is incomplete on purpose, as with `pytest -x`."""
    problems: list[str] = field(default_factory=list)
    """Reasons other than its results for which the run failed when it ended, such as regressions from `--baseline`."""
    unproved: list[str] = field(default_factory=list)
    """What the run was asked to show in addition to its checks, and could not."""
    without_evidence: list[str] = field(default_factory=list)
    """What the user asked for, such as a comparison with a baseline or an export, and did not get."""
    excused: list[Key] = field(default_factory=list)
    """The failures that counted as known when the run ended, because of `--only-new`."""

    @property
    def gpu(self) -> str | None:
        return self.environment.get("gpu")

    def counts(self) -> Counter[str]:
        return Counter(result.outcome for result in self.results.values())

    def header(self) -> dict[str, Any]:
        """Return the fields of a result file's first line."""
        names = ("started", "tier", "seed", "shard", "command", "selection", "environment", "require_gpu")
        return {"format": FORMAT, "run": self.id, **{name: getattr(self, name) for name in names}}

    def conclusion(self) -> dict[str, Any]:
        """Return the fields, other than the results and the gaps, that the verdict depends on."""
        facts = {"stopped_at_failure": self.stopped_at_failure, "problems": self.problems, "unproved": self.unproved}
        lists = {"without_evidence": self.without_evidence, "excused": self.excused}
        return {name: value for name, value in {**facts, **lists}.items() if value}

    def last_line(self, verdict: str | None) -> dict[str, Any]:
        """Return the fields of a result file's last line."""
        optional = {"verdict": verdict, "gaps": self.gaps or None, "passed": self.passed, "promoted": self.promoted}
        present = {name: value for name, value in optional.items() if value is not None}
        return {"finished": not self.gaps, **present, **self.conclusion(), "notes": self.notes}

    @classmethod
    def from_lines(cls, header: dict[str, Any], last_line: dict[str, Any]) -> "Run":
        """Return a run with no results yet. The verdict in the file is for other programs: we decide it again."""
        given = {name: value for name, value in (last_line | header).items() if value is not None}
        run = msgspec.convert({**given, "id": header.get("run"), "results": {}}, cls)
        started = datetime.fromisoformat(run.started)
        run.started = timestamp(started.astimezone(UTC) if started.tzinfo else started.replace(tzinfo=UTC))
        run.shard = run.shard and "{}/{}".format(*parse_shard(run.shard))
        if "require_gpu" not in header:  # version 1 has the option only in its command
            run.require_gpu = "--require-gpu" in run.command.split()
        return run


def fresh_id() -> str:
    """Return a name for a run that the user has not named: the time in UTC, and a random suffix."""
    return f"{datetime.now(UTC):%Y%m%d-%H%M%S}-{secrets.token_hex(3)}"


def is_generated(run_id: str) -> bool:
    """Return whether the name came from `fresh_id`, and not from a person."""
    return re.fullmatch(r"\d{8}-\d{6}-[0-9a-f]+", run_id) is not None


def timestamp(moment: datetime | None = None) -> str:
    return (moment or datetime.now(UTC)).isoformat(timespec="milliseconds")


def parse_shard(text: str) -> tuple[int, int]:
    """Return the index and the number of shards from a text such as `2/8`."""
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise ValueError(f"a shard is I/N with I from 1 to N, not {text!r}")
    return int(index), int(count)
