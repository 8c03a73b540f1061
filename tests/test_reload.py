"""What `serialization` makes of the outputs that its two workers report. The workers here are scripted."""

import contextlib
from types import SimpleNamespace

import numpy as np
import pytest

from conformance.cases.case import Case
from conformance.checks.registry import perform
from conformance.runtime.machine import Machine
from conformance.stages import in_worker
from conformance.stages.case_run import CaseRun
from conformance.targets.base import Built
from conformance.targets.builtin import Builtin


class Scripted:
    def __init__(self, answers):
        self.answers, self.asked, self.restarts = list(answers), [], 0

    def call(self, function, *arguments):
        self.asked.append(arguments)
        return self.answers.pop(0)

    def close(self):
        self.restarts += 1


def reload(workers, config, loads, outputs_in_builder="same"):
    """`loads` has a word for the first and the second load of each attempt."""
    reference = workers.store.get(config)
    [expected] = reference.points[0].outputs
    right = expected.values.reshape(expected.shape).astype(expected.dtype)
    outputs = {"same": right, "nudged": np.nextafter(right, np.float32(9)), "wrong": right + 1, "cut": right[1:]}
    ran = in_worker.Ran([[right]], 0, [], {0: b"kernels"})
    builder = Scripted(
        [b"graph", Built(b"plan", 4, [expected.dtype]), ran, ran._replace(outputs=[[outputs[outputs_in_builder]]])]
    )
    loader = Scripted([[[outputs[word]]] for word in attempt.split()] for attempt in loads)
    machine = Machine()
    scripted = SimpleNamespace(
        builder=lambda _: builder,
        loader=lambda _: loader,
        gpu=contextlib.nullcontext,
        machine=machine,
        store=workers.store,
    )
    return perform(CaseRun(scripted, Builtin(), Case(config), reference), "serialization"), loader


@pytest.mark.parametrize(
    ("loads", "outcome", "words"),
    [
        (["same same"], "passed", None),
        (["nudged same", "same same"], "passed", "fresh processes gave identical outputs"),
        (["nudged nudged", "nudged nudged"], "failed", "after the first load"),
        (["same nudged", "same nudged"], "failed", "after the second load"),
        (["wrong same"], "failed", "outside its budget"),
        (["nudged wrong"], "failed", "outside its budget"),
        (["cut same"], "failed", "has shape"),
    ],
)
def test_only_a_right_result_that_moved_once_is_let_pass(workers, records, loads, outcome, words):
    result, loader = reload(workers, records.subject("fc-fp32-shared_weight"), loads)
    assert (result.outcome, result.symptom) == (outcome, "reload" if outcome == "failed" else None)
    assert words in result.reason if words else result.reason is None
    assert not loader.answers and loader.restarts == len(loads) - 1


@pytest.mark.parametrize(("tier", "kernels"), [("smoke", {}), ("pr", {0: b"kernels"})])
def test_the_loader_compiles_smoke_cases_itself(workers, records, tier, kernels):
    cases = records.subjects("fc").values()
    config = next(c for c in cases if c.tier == tier and c.id.startswith("fc-fp32-static"))
    assert reload(workers, config, ["same same"])[1].asked[0][-1] == kernels


def test_a_retry_whose_outputs_agree_but_are_wrong_fails(workers, records):
    result, _ = reload(workers, records.subject("fc-fp32-shared_weight"), ["nudged same", "wrong wrong"], "wrong")
    assert (result.outcome, result.symptom) == ("failed", "reload") and "outside its budget" in result.reason
