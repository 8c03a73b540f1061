"""Defines the records of one check's result and of a whole run. docs/formats.md describes their fields."""

import dataclasses
import json
import math
import re
import secrets
from collections import Counter
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

FORMAT = 2
"""Version 2 added the verdict, the outcome `inconclusive`, and a last line for runs that did not finish."""
OUTCOMES = ("passed", "failed", "known", "unsupported", "not-run", "inconclusive")

Key = tuple[str, str, str]
"""The case, target and check that identify a result within a run."""


EXCUSED_GROWTH = 3.0
"""A failure that has grown by more than this factor is another failure. Other inputs move its size by less."""


@dataclass(frozen=True)
class Coverage:
    """The values that one input of a model was given."""

    name: str
    origin: str
    """`drawn`, `real`, or `inner` for a part of a model, which gets the values that Paddle computes there."""
    shapes: list[str]
    low: float
    high: float


@dataclass(slots=True)
class Result:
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
    largest_error: float | None = None
    """The largest absolute error among the elements that are outside their budgets."""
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
    unproved: str | None = None
    """For a check that passed, the part of it that could not be tried."""
    gpu_lacks_precision: bool | None = None
    tactics: list[str] | None = None
    expectation: str | None = None
    """The kinds of expectation that applied, joined by commas."""
    visible_error: float | None = None
    visible_channel_error: float | None = None
    undecided: float | None = None
    op_pairs: list[str] | None = None
    """For a graph, each pair of ops in which the second reads the first, as in `conv2d > relu`.

    Once a failure has been reduced, these are the pairs that are left.
    """
    reduced: list[str] | None = None
    """For a failure, the smallest program that fails in the same way, with a line for each op."""
    script: str | None = None
    """The commands of a failure's reproduction."""
    rule_url: str | None = None
    diagnosis: list[str] | None = None
    """For a model in half precision: why it fails, with a line for each place, or how near it comes to failing."""
    kept_fp32: list[str] | None = None
    """The names that `--keep-fp32` gave or found."""
    eight_bit: str | None = None
    """For a quantized case, how many of its sums of products the engine computes in 8 bits."""
    inputs: list[dict[str, Any]] | None = None
    """For a model whose outputs were compared, the fields of a `Coverage` for each input."""
    attempts: int | None = None
    failed_attempts: int | None = None
    """For a failure that was run again, how often the check ran in all, and how often it failed."""
    anchors: dict[str, list[Any]] | None = None
    """In a history, for each kind of measurement whose anchor is not this result's own value: the run and the value."""
    origins: dict[str, list[str]] | None = None
    """In a history, for each failure or change: the run in which it began, and then the versions that changed there."""

    @property
    def key(self) -> Key:
        return self.case, self.target, self.check

    @property
    def ran(self) -> bool:
        return self.outcome in ("passed", "failed", "known")

    @property
    def passed_when_run_again(self) -> bool:
        return (self.failed_attempts or 0) < (self.attempts or 0)

    @property
    def sizes(self) -> dict[str, float]:
        """Return the measures of a failure's size, by the names of their anchors."""
        sizes = {"failure budget": self.budgets or None, "failure error": self.error_l2}
        return {name: size for name, size in sizes.items() if size is not None}

    @property
    def budgets(self) -> float:
        """Return the error as a multiple of what is allowed, in the test that it fails by the most."""
        return max(self.budget_used or 0, self.bias_used or 0)

    @property
    def error_signature(self) -> str:
        """Return the start of an error's message, without the names and numbers that differ from case to case."""
        if self.symptom not in ("error", "abort", "contract", "refused"):
            return ""
        first_lines = " ".join((self.reason or "").splitlines()[:2])
        return re.sub(r"\S*[\d/_]\S*|\s+", "", first_lines)[:120]

    def fails_like(self, later: "Result") -> bool:
        """Return whether a later result is this failure again: the same symptom, at about the first recorded size."""
        both_fail = self.outcome == later.outcome == "failed"
        kinds = {(each.definition, each.symptom, each.error_signature) for each in (self, later)}
        return both_fail and len(kinds) == 1 and self.growth_to(later) <= EXCUSED_GROWTH

    def growth_to(self, later: "Result") -> float:
        """Return by what factor the failure has grown. Anchors hold its first size, so that small steps add up."""
        first = self.sizes | {name: size for name, (_, size) in (self.anchors or {}).items() if name in self.sizes}
        return max((size / first[name] for name, size in later.sizes.items() if first.get(name)), default=1)

    @property
    def was_flaky(self) -> bool:
        """Return whether a failure was taken for chance. It then excuses no later one."""
        return self.passed_when_run_again or "flaky" in (self.origins or {})

    def fail(self, symptom: str, reason: str) -> None:
        self.outcome = "failed"
        self.symptom = symptom
        self.reason = reason

    def leave_unproved(self, what: str) -> None:
        self.unproved = f"{self.unproved}; {what}" if self.unproved else what

    def to_json(self) -> dict[str, Any]:
        """Return the fields that are not None."""
        return {name: value for name in _VALIDATORS if (value := getattr(self, name)) is not None}

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Result":
        """Raise ValueError with the cause if a field is invalid. Fields that a later release added are ignored."""
        known = {name: value for name, value in fields.items() if name in _VALIDATORS and value is not None}
        for name, value in known.items():
            if not _VALIDATORS[name](value):
                raise ValueError(f"{name} cannot be {json.dumps(value)[:60]}")
        if missing := [name for name in _REQUIRED_FIELDS if name not in known]:
            raise ValueError(f"{missing[0]} is missing")
        return cls(**known)


def _is_measurement(value: Any) -> bool:
    """Return whether the value is a finite number that is not negative."""
    return type(value) in (int, float) and 0 <= value < math.inf


def _is_latency_list(value: Any) -> bool:
    return type(value) is list and all(_is_measurement(sample) and sample > 0 for sample in value)


def _is_text_list(value: Any) -> bool:
    return type(value) is list and all(type(item) is str for item in value)


def _is_coverage(value: Any) -> bool:
    kinds = {"name": (str,), "origin": (str,), "shapes": (list,), "low": (int, float), "high": (int, float)}
    is_typed = type(value) is dict and all(type(value.get(name)) in kind for name, kind in kinds.items())
    return is_typed and _is_text_list(value["shapes"])


def _is_anchor(value: Any) -> bool:
    return type(value) is list and len(value) == 2 and type(value[0]) is str and _is_measurement(value[1])


def _is_shallow(value: Any, levels: int = 8) -> bool:
    """Return whether lists and dicts are nested at most `levels` deep in the value."""
    if not isinstance(value, dict | list):
        return True
    items = value.values() if isinstance(value, dict) else value
    return levels > 0 and all(_is_shallow(item, levels - 1) for item in items)


def _string_list(value: Any) -> list[str]:
    """Return the items of a list as strings. Anything other than a list gives an empty list."""
    return [str(item) for item in value] if isinstance(value, list) else []


_REQUIRED_FIELDS = ("case", "definition", "op", "target", "check", "outcome")
_VALIDATORS = {
    # Each field of `Result` is a string, unless a later entry here says otherwise.
    **{result_field.name: lambda value: type(value) is str for result_field in dataclasses.fields(Result)},
    **dict.fromkeys(
        ("budget_used", "bias_used", "error_l2", "largest_error", "plan_bytes", "device_bytes"), _is_measurement
    ),
    **dict.fromkeys(("engine_ops", "fallback_ops", "transposes", "attempts", "failed_attempts"), _is_measurement),
    **dict.fromkeys(("visible_error", "visible_channel_error", "undecided"), _is_measurement),
    "outcome": lambda value: value in OUTCOMES,
    **dict.fromkeys(("sampled", "gpu_lacks_precision"), lambda value: type(value) is bool),
    **dict.fromkeys(("tactics", "op_pairs", "reduced", "diagnosis", "kept_fp32"), _is_text_list),
    "error_map": lambda value: type(value) is dict and _is_shallow(value),
    "inputs": lambda value: type(value) is list and all(map(_is_coverage, value)),
    "anchors": lambda value: type(value) is dict and all(map(_is_anchor, value.values())),
    "origins": lambda value: type(value) is dict and all(each and _is_text_list(each) for each in value.values()),
    "latency_us": _is_latency_list,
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

    def take_conclusion(self, fields: dict[str, Any]) -> None:
        """Restore the fields that `conclusion` returned."""
        self.stopped_at_failure = fields.get("stopped_at_failure") is True
        self.problems = _string_list(fields.get("problems"))
        self.unproved = _string_list(fields.get("unproved"))
        self.without_evidence = _string_list(fields.get("without_evidence"))
        self.excused = [(str(case), str(target), str(check)) for case, target, check in fields.get("excused") or ()]

    def last_line(self, verdict: str | None) -> dict[str, Any]:
        """Return the fields of a result file's last line."""
        optional = {"verdict": verdict, "gaps": self.gaps or None, "passed": self.passed, "promoted": self.promoted}
        present = {name: value for name, value in optional.items() if value is not None}
        return {"finished": not self.gaps, **present, **self.conclusion(), "notes": self.notes}

    def take_last_line(self, fields: dict[str, Any]) -> None:
        """Read a result file's last line. The verdict there is for other programs: we always decide it again."""
        self.notes += _string_list(fields.get("notes"))
        self.gaps = _string_list(fields.get("gaps"))
        self.passed = fields["passed"] if type(fields.get("passed")) is bool else None
        self.promoted = fields["promoted"] if type(fields.get("promoted")) is str else None
        self.take_conclusion(fields)

    @classmethod
    def from_header(cls, header: dict[str, Any]) -> "Run":
        """Return a run with no results yet. Raise ValueError with the cause if the header is invalid."""
        for name, kind in (("run", str), ("started", str), ("tier", str), ("seed", int), ("environment", dict)):
            if type(header.get(name)) is not kind:
                raise ValueError(f"{name} is missing, or is not of type {kind.__name__}")
        started = datetime.fromisoformat(header["started"])
        started = started.astimezone(UTC) if started.tzinfo else started.replace(tzinfo=UTC)
        environment = {name: None if value is None else str(value) for name, value in header["environment"].items()}
        run = cls(header["run"], timestamp(started), header["tier"], header["seed"], environment)
        if header.get("shard") is not None:
            index, count = parse_shard(str(header["shard"]))
            run.shard = f"{index}/{count}"
        run.command = str(header.get("command") or "")
        run.selection = str(header.get("selection") or "")
        # A version 1 header has no `require_gpu` field, so the option is looked up in its command.
        run.require_gpu = bool(header.get("require_gpu", "--require-gpu" in run.command.split()))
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
