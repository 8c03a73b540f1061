"""What one check of one case found. The names of the fields are the file format, and their docstrings its manual."""

import dataclasses
import re
import sys
from dataclasses import dataclass
from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, to_builtins

from conformance.cases.case import Case
from conformance.cases.graphs.subjects import GeneratedGraph, Graph
from conformance.cases.models import Model
from conformance.cases.ops import OpSubject

Outcome = Literal["passed", "failed", "known", "unsupported", "not-run", "inconclusive"]
OUTCOMES: tuple[Outcome, ...] = get_args(Outcome)
EXCUSED_GROWTH = 3.0
"""A failure that has grown by more than this factor is another failure. Other inputs move its size by less."""

Key = tuple[str, str, str]
"""The case, target and check that identify a result within a run."""
Count = Annotated[int, Meta(ge=0)]
Measure = Count | Annotated[float, Meta(ge=0, le=sys.float_info.max)]


@dataclass(frozen=True)
class Coverage:
    """The values that one input of a model was given."""

    name: str
    origin: str
    """`drawn`, `real`, or `inner` for a part of a model, which gets the values that Paddle computes there."""
    shapes: list[str]
    low: float
    high: float


@dataclass(frozen=True)
class Example:
    """One of the input files that agreed worst."""

    file: str
    is_same: bool
    is_explained: bool
    """Whether rounding explains its error."""
    error_l2: Measure
    answers: list[str]
    """Paddle's, and then the target's."""
    pictures: list[str]
    """The image with each answer drawn, as JPEG files in base64. There is only one if they look alike."""


@dataclass(frozen=True)
class Agreement:
    """How a model agreed with Paddle over a user's input files."""

    task: str
    inputs: Count
    agreed: Count
    budgeted: Count
    """How many got the full budget."""
    summary: str
    worst: list[Example]
    """An `Example` for each of the files that agreed worst."""
    unread: list[str]
    """Why each of the first files that could not be checked was not."""
    unread_count: Count
    passed_over: Count
    """How many files were of other kinds."""
    assumed: str | None
    """What was assumed of the preprocessing."""


@dataclass(frozen=True)
class Layer:
    """One op of a model."""

    op: str
    """By the name that `--keep-fp32` takes."""
    layer: str
    precision: str
    error: Measure | None
    """The relative L2 error of its result. It is None if the converted graph has no such tensor."""
    added: Measure | None
    """By how much that is larger than the error of its inputs."""

    @property
    def title(self) -> str:
        return f"{self.op} in {self.layer}" if self.layer else self.op


@dataclass(frozen=True)
class EngineLayer:
    """One layer of a model's engine, after TensorRT has fused the ops."""

    name: str
    ops: list[str]
    """Paddle's ops in it, named as in `Layer`. For a user's file with no Paddle at hand, they are its ONNX nodes."""
    precision: str | None
    microseconds: Measure
    error: Measure | None = None
    """The relative L2 error of its results on the GPU, if they can be seen."""
    added: Measure | None = None

    @property
    def title(self) -> str:
        """Return what the user knows it by. TensorRT's own name changes from build to build."""
        return " + ".join(self.ops) or self.name


@dataclass
class Identity:
    """Which check this is. The fields up to `outcome` are always there, and any other only if it has a value."""

    __slots__ = ()
    case: str
    definition: str
    """A hash of the record's function and the case's axis values."""
    op: str
    """The op's name, or `model` or `graph`."""
    target: str
    check: str
    outcome: Outcome
    dtype: str | None = None
    route: str | None = None
    axes: str | None = None
    """The labels of a fixed case's axis values, which its id does not spell out."""
    model: str | None = None
    """The name of the model that the case checks, whole or in part."""
    generated: bool | None = None
    """Whether the case is a graph that later runs will not draw again."""
    invalid: bool | None = None
    """Whether the case is a program that must be refused."""


@dataclass(kw_only=True)
class Trouble:
    """What went wrong or could not be shown, and what was learnt about it."""

    __slots__ = ()
    symptom: str | None = None
    reason: str | None = None
    """What went wrong or was noticed."""
    signature: str | None = None
    """The start of an error's message, without the names and numbers that differ from case to case."""
    unproved: str | None = None
    """Of a check that passed, the part that could not be tried."""
    gpu_lacks_precision: bool | None = None
    """Whether the check is `not-run` because the GPU cannot compute in its dtype."""
    rule: str | None = None
    """The known-failure rule that applies."""
    rule_url: str | None = None
    replay: str | None = None
    """The command that runs the check again."""
    reproduction: str | None = None
    """The folder of a failure's reproduction."""
    script: str | None = None
    """The commands of that reproduction."""
    op_pairs: list[str] | None = None
    """Of a graph or a model, which op reads which."""
    reduced: list[str] | None = None
    """The listing of the smallest program that fails."""
    diagnosis: list[str] | None = None
    """What harms half precision."""
    culprit: str | None = None
    """Of a model's failure, the op or node at fault."""
    remedy: str | None = None
    """A command that may mend it."""
    attempts: Count | None = None
    """How often a failure was run in all."""
    failed_attempts: Count | None = None


@dataclass(kw_only=True)
class Accuracy:
    """How the outputs compared with Paddle's."""

    __slots__ = ()
    budget_used: Measure | None = None
    """The largest share of the budget in any element. Above 1 fails."""
    bias_used: Measure | None = None
    """The same in any test of a whole output or channel."""
    error_l2: Measure | None = None
    """The relative L2 error."""
    largest_error: Measure | None = None
    """The largest absolute error outside the budget."""
    error_map: dict[str, list[int | str | list[float]]] | None = None
    """Of a failure, the worst share along each axis, and a plane of the cells over budget."""
    sampled: bool | None = None
    """Whether the reference is a sample of the output."""
    reference_dtype: str | None = None
    """Its dtype, if that is not float64."""
    expectation: str | None = None
    """The kinds of expectation that applied, joined by commas."""
    visible_error: Measure | None = None
    """The smallest relative error that would have failed, had it been in all of an output."""
    visible_channel_error: Measure | None = None
    """The same for an error in one channel."""
    undecided: Measure | None = None
    """The share of elements or rows that had several right answers."""
    inputs: list[Coverage] | None = None
    """A `Coverage` for each input of a model."""
    agreement: Agreement | None = None
    """An `Agreement`, for a model with input files."""
    layers: list[Layer] | None = None
    """With `--layers`, a `Layer` for each op."""


@dataclass(kw_only=True)
class Engine:
    """What was built, and what it costs."""

    __slots__ = ()
    execution: str | None = None
    """How its plugins ran: `in-engine` or `hosted`."""
    plan_bytes: Measure | None = None
    device_bytes: Measure | None = None
    """The working memory of the engines and the plugins."""
    latency_us: list[Annotated[float, Meta(gt=0, le=sys.float_info.max)]] | None = None
    """One sample for each engine that was timed."""
    old_plan: str | None = None
    """`same bits`, `within budget` or `refused`."""
    kernel_dtype: str | None = None
    """The dtype that the plugins' kernels were compiled for, where they declare one."""
    engine_ops: Count | None = None
    fallback_ops: Count | None = None
    transposes: Count | None = None
    tactics: list[str] | None = None
    """The kernel of each layer: on full TensorRT, and for graphs and quantized cases."""
    kept_fp32: list[str] | None = None
    eight_bit: str | None = None
    """How many layers ran in 8 bits."""
    engine_layers: list[EngineLayer] | None = None
    """With `--layers` and a GPU, an `EngineLayer` for each layer."""
    folded_ops: list[str] | None = None
    """The ops that are in none of those."""


@dataclass(kw_only=True)
class InHistory:
    """What a history adds."""

    __slots__ = ()
    anchors: dict[str, tuple[str, Measure]] | None = None
    """For each kind of measurement whose anchor is not this result's own value: the run and the value."""
    origins: dict[str, Annotated[list[str], Meta(min_length=1)]] | None = None
    """For each failure or change: the run in which it began, and then the versions that changed there."""


@dataclass(slots=True)
class Result(InHistory, Engine, Accuracy, Trouble, Identity):
    @classmethod
    def of(cls, case: Case, target: str, check: str) -> "Result":
        """Return a pass with no measurements yet."""
        subject = case.subject
        result = cls(
            case.id, subject.definition, subject.name, target, check, "passed", subject.axes["dtype"], case.route
        )
        result.model = subject.model if isinstance(subject, Model) else None
        result.generated, result.invalid = isinstance(subject, GeneratedGraph) or None, bool(subject.invalid) or None
        if isinstance(subject, OpSubject) and (spelled_out := subject.op.id_of(subject.axes)) != subject.id:
            variant = subject.variant.name if subject.variant else None
            result.axes = "-".join(filter(None, [spelled_out.partition("-")[2], case.route, variant]))
        return result

    @property
    def key(self) -> Key:
        return self.case, self.target, self.check

    @property
    def is_graph(self) -> bool:
        return self.op == Graph.name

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

    def fails_like(self, later: "Result") -> bool:
        """Return whether a later result is this failure again: the same symptom, at about the first recorded size."""
        both_fail = self.outcome == later.outcome == "failed"
        kinds = {(each.definition, each.symptom, each.signature) for each in (self, later)}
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
        self.signature = signature_of(symptom, reason)

    def leave_unproved(self, what: str) -> None:
        self.unproved = f"{self.unproved}; {what}" if self.unproved else what

    def to_json(self) -> dict[str, Any]:
        """Return the fields that are not None."""
        fields = {name: value for name in _FIELDS if (value := getattr(self, name)) is not None}
        nested = ("inputs", "agreement", "layers", "engine_layers")
        return fields | {name: to_builtins(fields[name]) for name in nested if name in fields}


_FIELDS = [field.name for field in dataclasses.fields(Result)]


def signature_of(symptom: str | None, message: str) -> str | None:
    if symptom not in ("error", "abort", "contract", "refused"):
        return None
    return re.sub(r"\S*[\d/_]\S*|\s+", "", " ".join(message.splitlines()[:2]))[:120]
