"""Compares a target with Paddle on all of a user's input files. docs/data.md has the method."""

import contextlib
import dataclasses
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from conformance.cases.data import Data
from conformance.cases.models import Model
from conformance.checks.result import Agreement, Coverage, Example, Result
from conformance.errors import Finding
from conformance.oracle import accuracy, budget, digests
from conformance.oracle.accuracy import Measured, percent
from conformance.oracle.compare import compare
from conformance.oracle.comparison import LARGEST_SHARE
from conformance.oracle.tasks import Match
from conformance.precision import is_float
from conformance.reference.store import PaddleStore
from conformance.stages import streaming
from conformance.stages.case_run import CaseRun
from conformance.stages.in_worker import Runs
from conformance.stages.streaming import Streamed

_WORST = 2
"""So many inputs get the full budget for their error, and so many for their answer."""
_MOST_EXAMPLES, _MOST_NAMED, _MOST_UNREAD, _MOST_SHAPES = 4, 5, 20, 1000
_NEAR = 0.1
"""If it took a larger relative error to change an answer, that was no near-tie."""
_LEEWAY = 2.0
"""An error up to this many times one that passed the full budget is taken for rounding too."""


@dataclass(eq=False)
class _Input:
    name: str
    match: Match
    errors: list[float]
    """Each relative to its output's scale."""
    severity: float
    """The largest error, as a multiple of what rounding explains in the inputs that have the full budget."""

    @property
    def error(self) -> float:
        return max(self.errors)


@contextlib.contextmanager
def judged(run: CaseRun, result: Result, on_gpu: bool) -> Iterator[Runs]:
    """Run every input, and add the worst to the reference. After the block has compared those, judge the others.

    The block fills the list with the target's outputs at the points of the reference.
    """
    outputs: Runs = []
    model = run.case.subject
    leaves_it_to_the_gpu = not on_gpu and run.has_accuracy and not run.target.obstacles(run.workers.machine)[1]
    if not (isinstance(model, Model) and (data := model.data)) or leaves_it_to_the_gpu:
        yield outputs
        return
    streamed, failure = survey(run, data, on_gpu), None
    try:
        yield outputs
    except Finding as finding:
        if result.budget_used is None:  # the outputs do not even have the right form
            raise
        failure = finding
    for point, each in zip(run.reference.points, outputs, strict=False):
        if point.file in data.names and point.file not in streamed.answers:
            streamed.answers[point.file] = digests.digest(each, data.task)
    inputs = _compared(run, data, streamed)
    unexplained = _unexplained(run, inputs, outputs if failure else None)
    result.agreement = _summary(run, data, streamed, inputs, unexplained)
    result.inputs = [_widened(each, streamed) for each in result.inputs or ()]
    if unexplained:
        result.budget_used = max(result.budget_used or 0, min(unexplained[0].severity, LARGEST_SHARE))
        names = f"rounding does not explain the error of {_named(unexplained)}"
        if failure is None or failure.symptom == "inaccurate":
            raise Finding("mismatch", names)
        raise Finding(failure.symptom, f"{failure.message}\n{names}")
    if failure:
        raise failure
    if data.pools_errors(run.reference.points[0].outputs):
        _limit_pooled_errors(run, model, data, inputs, result)
    if result.agreement.agreed < data.wanted_agreement * len(inputs):
        least = f"only {result.agreement.summary}, and at least {percent(data.wanted_agreement)} must"
        raise Finding("inaccurate", f"{least}. If that is close enough for you, lower --min-agreement")


def survey(run: CaseRun, data: Data, on_gpu: bool) -> Streamed:
    """Run every input. Where Paddle is, give those that agree worst the full budget."""
    streamed = streaming.stream(run, data, on_gpu)
    if isinstance(run.workers.store, PaddleStore):
        inputs = _compared(run, data, streamed)
        differing = sorted((each for each in inputs if not each.match.is_same), key=lambda each: -each.match.distance)
        worst = [*inputs[:_WORST], *differing[:_WORST], *sorted(inputs, key=lambda each: -each.error)[:1]]
        extremes = [name for _, name in streamed.ends.values() if name in streamed.answers]
        data.worst = [*(data.worst or ()), *(each.name for each in worst), *extremes[:2]]
        give_full_budget(run, data)
    return streamed


def give_full_budget(run: CaseRun, data: Data) -> None:
    """Add the files that agreed worst to the reference."""
    store, held = run.workers.store, {point.file for point in run.reference.points}
    assert isinstance(store, PaddleStore)
    if names := [name for name in dict.fromkeys(data.worst or ()) if name not in held]:
        run.status = f"Paddle is working out the full budget of the {len(names)} {data.noun}s that agree worst"
        saved = dataclasses.replace(run.saved, points=list(map(data.point, names)))
        run.add_points(store.of_program(saved, run.precision, store.seed).points)
        run.status = None
    streaming.complete_answers(run, data)


def _compared(run: CaseRun, data: Data, streamed: Streamed) -> list[_Input]:
    """Return the inputs, from the worst on."""
    points, arithmetic = run.reference.points, run.arithmetic
    errors = {name: digests.errors(data.answers[name], own, name) for name, own in streamed.answers.items()}
    budgets = [
        Measured(index, "", allowed, 1.0 if expected.is_labels else budget.rms(budget.representable(expected)))
        for point in points
        for index, expected in enumerate(point.outputs)
        if (allowed := digests.explained(expected, arithmetic)) is not None
    ]
    every = [*budgets, *(each for of_input in errors.values() for each in of_input)]
    scales = dict(zip(every, accuracy.scales(every, arithmetic.probabilities), strict=True))

    def relative(measured: Measured) -> float:
        return min(measured.error / (scales[measured] or math.ulp(0)), LARGEST_SHARE)

    explained = {each.output: relative(each) for each in sorted(budgets, key=relative)}
    inputs = []
    for name, of_input in errors.items():
        match = data.task.match(data.answers[name].said, streamed.answers[name].said)
        own = list(map(relative, of_input))
        severities = [own[index] / limit for index, limit in explained.items() if limit]
        inputs.append(_Input(name, match, own, max([*severities, (1 + match.distance) * match.is_beyond_ties])))
    return sorted(inputs, key=lambda each: (-each.severity, -each.match.distance, -each.error))


def _unexplained(run: CaseRun, inputs: Sequence[_Input], failing_outputs: Runs | None) -> list[_Input]:
    """Return the inputs whose errors are outside their own budget, or far larger than those of any that are within."""
    points, arithmetic = run.reference.points, dataclasses.replace(run.arithmetic, max_error=math.inf)
    is_within = dict.fromkeys((point.file for point in points), True)
    for point, outputs in zip(points, failing_outputs or (), strict=False):
        is_within[point.file] = compare([outputs], [point], arithmetic).finding is None
    most = max(1, _LEEWAY * max((each.severity for each in inputs if is_within.get(each.name)), default=0))
    return [each for each in inputs if not is_within.get(each.name, each.severity <= most)]


def _limit_pooled_errors(run: CaseRun, model: Model, data: Data, inputs: Sequence[_Input], result: Result) -> None:
    floats = [index for index, each in enumerate(run.reference.points[0].outputs) if is_float(each.dtype)]
    # A few inputs may be far more sensitive than the rest. As many are left out as may give another answer.
    count = max(math.ceil(data.wanted_agreement * len(inputs)), len(inputs) // 2)
    pooled = {index: budget.rms(np.sort([each.errors[index] for each in inputs])[:count]) for index in floats}
    result.error_l2 = float(f"{max(pooled.values(), default=0):.4g}")
    for index, error in pooled.items():
        if error > model.max_error:
            where = f"over the best {count} of {len(inputs)} inputs, output {index}"
            raise Finding("inaccurate", accuracy.too_large(where, error, model.max_error, model.dtype))


def _summary(
    run: CaseRun, data: Data, streamed: Streamed, inputs: Sequence[_Input], unexplained: Sequence[_Input]
) -> Agreement:
    kind, differing = data.task.kind, [each for each in inputs if not each.match.is_same]
    by_rounding = [each for each in differing if each not in unexplained]
    # The rows of two right lists of boxes may be in another order, so their error says nothing.
    near_ties = [each for each in by_rounding if each.error <= _NEAR or data.task.name == "detection"]
    agreed, nouns = len(inputs) - len(differing), f"{len(inputs)} {data.noun}{'s' * (len(inputs) != 1)}"
    parts = [
        f"{agreed} of {nouns} give{'s' * (len(inputs) == 1)} the same {kind.noun}" if kind.noun else f"{nouns} ran"
    ]
    parts += filter(None, [kind.figure([each.match for each in inputs])])
    parts += [f"{len(near_ties)} at a near-tie went the other way"] if near_ties else []
    if far := len(by_rounding) - len(near_ties):
        parts.append(f"{far} changed through rounding errors of over {percent(_NEAR)}")
    parts += ["if those are the scores of classes, pass --task classification"] if data.task.is_doubtful else []
    shown = list({each.name: each for each in (*unexplained, *differing, *inputs)}.values())[:_MOST_EXAMPLES]
    examples = [_example(data, streamed, each, is_explained=each not in unexplained) for each in shown]
    budgeted = sum(point.file in data.names for point in run.reference.points)
    skipped = list(data.unread.values())[:_MOST_UNREAD], len(data.unread), data.passed_over
    return Agreement(data.task.name, len(inputs), agreed, budgeted, "; ".join(parts), examples, *skipped, data.assumed)


def _example(data: Data, streamed: Streamed, found: _Input, is_explained: bool) -> Example:
    answers = data.answers[found.name].said, streamed.answers[found.name].said
    pictures, point = [], data.point(found.name)
    if data.noun == "image" and any(len(each.shape) == 4 for each in point.inputs):
        from conformance.inputs.thumbnails import thumbnail

        pictures = list(dict.fromkeys(thumbnail(point, data.task, each) for each in answers))
    texts, error = list(map(data.task.show, answers)), float(f"{found.errors[data.task.output]:.4g}")
    return Example(found.name, found.match.is_same, is_explained, error, texts, pictures)


def _widened(covered: Coverage, streamed: Streamed) -> Coverage:
    shapes = ["x".join(map(str, shape)) or "scalar" for shape in streamed.shapes[covered.name]]
    low, high = (sign * streamed.ends[covered.name, sign][0] for sign in (-1, 1))
    return dataclasses.replace(covered, shapes=shapes[:_MOST_SHAPES], low=low, high=high)


def _named(inputs: Sequence[_Input]) -> str:
    more = [f"and {len(inputs) - _MOST_NAMED} more"] if inputs[_MOST_NAMED:] else []
    return ", ".join([*(each.name for each in inputs[:_MOST_NAMED]), *more])
