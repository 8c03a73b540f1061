"""Runs Paddle and a target once on each of a user's inputs, and keeps only digests of their outputs."""

import contextlib
import math
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from conformance.cases.data import Data
from conformance.cases.point import Point
from conformance.errors import BadInput, FatalError, Finding
from conformance.oracle import digests
from conformance.oracle.digests import Digest
from conformance.oracle.tasks import Task
from conformance.precision import Array, Shape
from conformance.reference.in_paddle import predicting
from conformance.reference.store import PaddleStore
from conformance.stages import in_worker
from conformance.stages.case_run import CaseRun
from conformance.system.serving import report_progress
from conformance.targets.base import Feeds, Target
from conformance.targets.protocols import OpensOnCpu, RunsOnCpu, supports

_MOST_AT_ONCE, _MOST_BYTES = 16, 2**24
_NEAR = 1e-3
"""Paddle's quick run must be this near its exact one."""

_held: list[Callable[[Feeds], Sequence[Array]]] = []
"""In the worker, what runs the target."""


@dataclass
class Streamed:
    answers: dict[str, Digest] = field(default_factory=dict)
    """The target's. Paddle's are in `Data.answers`."""
    shapes: dict[str, dict[Shape, None]] = field(default_factory=dict)
    ends: dict[tuple[str, int], tuple[float, str]] = field(default_factory=dict)
    """For each input and sign, the greatest value times that sign, and the first file that has it."""

    def note_range(self, name: str, point: Point) -> None:
        for tensor in point.inputs:
            self.shapes.setdefault(tensor.name, {})[tensor.shape] = None
            for sign, end in zip((-1, 1), tensor.range, strict=True):
                if sign * end > self.ends.get((tensor.name, sign), (-math.inf,))[0]:
                    self.ends[tensor.name, sign] = sign * end, name


def stream(run: CaseRun, data: Data, on_gpu: bool) -> Streamed:
    """Run the files that the reference does not hold."""
    streamed, held = Streamed(), {point.file for point in run.reference.points}
    for point in run.reference.points:
        streamed.note_range(point.label, point)
    if not (names := [name for name in data.names if name not in held and name not in data.unread]):
        return streamed
    lock = run.workers.gpu if on_gpu else contextlib.nullcontext
    with contextlib.ExitStack() as stack:
        stack.callback(setattr, run, "status", None)
        paddle = None if data.answers.keys() >= set(names) else stack.enter_context(_paddle(run, data))
        made = run.built.saved if on_gpu else run.converted
        with lock():
            run.builder.call(_hold, run.target, made, on_gpu)
        started, done = time.monotonic(), 0
        for points in _chunks(data, names):
            if paddle and (lacking := [point for point in points if point.file not in data.answers]):
                _ask_paddle(paddle, data, lacking)
            by_name = {str(point.file): point for point in points if point.file in data.answers}
            try:
                with lock():
                    answers = run.builder.call(_digests, [point.feeds for point in by_name.values()], data.task)
            except Finding as finding:
                name = list(by_name)[run.builder.progress or 0]
                raise Finding(finding.symptom, f"for {name}, {finding.message}") from None
            streamed.answers.update(zip(by_name, answers, strict=True))
            for name, point in by_name.items():
                streamed.note_range(name, point)
            done += len(points)
            left = (time.monotonic() - started) * (len(names) - done) / done
            run.status = f"{done} of {len(names)} {data.noun}s are done, and about {left:.0f} s are left"
        with lock():
            run.builder.call(_release)
    return streamed


def complete_answers(run: CaseRun, data: Data) -> None:
    """Have Paddle answer each file that it has not answered yet."""
    for point in run.reference.points:
        if point.file in data.names and point.file not in data.answers:
            data.answers[point.file] = digest_of(point, data.task)
    if names := [name for name in data.names if name not in data.answers and name not in data.unread]:
        with _paddle(run, data) as paddle:
            for points in _chunks(data, names):
                _ask_paddle(paddle, data, points)


def _chunks(data: Data, names: Sequence[str]) -> Iterator[list[Point]]:
    points: list[Point] = []
    for name in names:
        try:
            point = data.point(name)
            if data.checksums.get(name, point.checksum) != point.checksum:
                raise BadInput(f"this host reads other values from {name} than Paddle was given: its OpenCV differs")
            points.append(point)
        except FatalError:
            raise
        except BadInput as error:
            data.unread[name] = str(error)
        size = sum(tensor.array.nbytes for point in points for tensor in point.inputs)
        if points and (len(points) == _MOST_AT_ONCE or size > _MOST_BYTES or name == names[-1]):
            yield points
            points = []


def _ask_paddle(paddle: PaddleStore, data: Data, points: Sequence[Point]) -> None:
    answers = paddle.call(predicting.digests, [point.feeds for point in points], data.task)
    for point, answer in zip(points, answers, strict=True):
        if isinstance(answer, str):
            data.unread[str(point.file)] = f"Paddle cannot run {point.file} at {point.input_shapes}: {answer}"
        else:
            data.answers[str(point.file)], data.checksums[str(point.file)] = answer, point.checksum


@contextlib.contextmanager
def _paddle(run: CaseRun, data: Data) -> Iterator[PaddleStore]:
    """Yield a worker of its own that holds the model, in the quickest way that gives the reference's first answer."""
    if not isinstance(store := run.workers.store, PaddleStore):
        raise FatalError("the bundle lacks Paddle's answers to its inputs: write it again")
    program, weights, _ = run.saved.for_paddle()
    first = run.reference.points[0]
    exact = None if any(each.indices is not None for each in first.outputs) else digest_of(first, data.task)
    for way in predicting.WAYS:
        with contextlib.closing(store.another()) as paddle:
            is_right = False
            with contextlib.suppress(Finding):
                paddle.call(predicting.hold, program, weights, way)
                [answer] = paddle.call(predicting.digests, [first.feeds], data.task)
                found = digests.errors(exact, answer, "") if exact and isinstance(answer, Digest) else []
                is_right = bool(found) and all(each.error <= _NEAR * each.size for each in found)
            if is_right or way == predicting.WAYS[-1]:
                yield paddle
                return


def digest_of(point: Point, task: Task) -> Digest:
    """Return the digest of Paddle's exact outputs."""
    return digests.digest([np.reshape(each.values, each.shape) for each in point.outputs], task)


def _hold(target: Target, made: bytes, on_gpu: bool) -> None:
    if on_gpu:
        _held[:] = [in_worker.load(target, made, {}).run]
    else:
        _held[:] = [target.opened(made) if supports(target, OpensOnCpu) else partial(_evaluated, target, made)]


def _evaluated(target: Target, converted: bytes, feeds: Feeds) -> Sequence[Array]:
    assert supports(target, RunsOnCpu)
    return target.evaluate(converted, [feeds])[0][0]


def _digests(runs: Sequence[Feeds], task: Task) -> list[Digest]:
    if not _held:
        raise Finding("abort", "the worker died between two inputs")
    found = []
    for at, feeds in enumerate(runs):
        report_progress(at)
        found.append(digests.digest(_held[0](feeds), task))
    return found


def _release() -> None:
    _held.clear()
