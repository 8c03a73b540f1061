import dataclasses
from unittest import mock

import pytest
from runs import case, result

from conformance.checks.old_plan import old_plan
from conformance.errors import BadInput, NotRun
from conformance.runtime.plan import Plan
from conformance.stages.plan_store import PlanStore
from conformance.system import archive

CASE = "dcnv2-fp16-groups2-lowered"


def test_a_kept_plan_is_offered_only_to_the_same_case_and_seed(tmp_path):
    plans = PlanStore(tmp_path, tmp_path)
    plans.keep("builtin", case(), b"plan", "maker", [])
    assert plans.fetch("builtin", case()).saved == b"plan"
    for other, asked in (
        (plans, case("op-b")),
        (plans, case(definition="new")),
        (PlanStore(None, tmp_path, 1), case()),
    ):
        with pytest.raises(NotRun):
            other.fetch("builtin", asked)
    (tmp_path / "builtin/op-fp16-a.plan").write_bytes(b"PK")
    with pytest.raises(BadInput, match=r"op-fp16-a\.plan is corrupt"):
        plans.fetch("builtin", case())


@pytest.mark.parametrize(
    ("outcome", "why", "expected"),
    [
        ("passed", None, "built by an older TensorRT"),
        ("inconclusive", "output 0 is 0 everywhere", "built by an older TensorRT; output 0 is 0 everywhere"),
    ],
)
def test_an_old_plan_names_its_maker_and_keeps_the_reason_of_the_comparison(outcome, why, expected, monkeypatch):
    def record(run, comparison, into):
        into.outcome, into.reason = outcome, why

    run = mock.MagicMock()
    monkeypatch.setattr("conformance.checks.old_plan.judging", mock.MagicMock(record=record))
    run.workers.plans.fetch.return_value.maker = "an older TensorRT"
    run.loader.call.return_value = []
    checked = result(check="old_plan")
    old_plan(run, checked)
    assert (checked.outcome, checked.reason) == (outcome, expected)


@pytest.mark.gpu
def test_an_old_plan_gives_the_same_outputs_or_is_refused_or_fails(project):
    other = "dcnv2-fp16-stride2-lowered"
    wrong = "dcnv2-fp16-batch2-lowered"
    cases = [f"--case={each}" for each in (CASE, other, wrong)]
    assert project.pytest(*cases, "-m", "accuracy", "--keep-plans=plans").status == 0

    def edit(case, change):
        path = project.path / f"plans/builtin/{case}.plan"
        fields = archive.unpack("kept plan", 1, path.read_bytes(), "")
        path.write_bytes(archive.pack("kept plan", 1, {**fields, **change(fields)}))

    def emptied(fields):
        plan = Plan.unpack(fields["saved"])
        steps = [dataclasses.replace(step, engine=bytes(4096)) for step in plan.steps]
        return {"saved": dataclasses.replace(plan, steps=steps).pack()}

    edit(other, lambda fields: {**emptied(fields), "maker": "an older TensorRT"})
    edit(wrong, emptied)
    outcome = project.pytest(*cases, "-m", "old_plan", "--old-plans=plans")
    assert [outcome.of("old_plan", each).old_plan for each in (CASE, other)] == ["same bits", "refused"]
    assert outcome.of("old_plan", wrong).symptom == "reload"


def test_a_generated_graph_has_no_old_plan_check_and_a_fixed_one_has(project):
    cases = ["graph-fp32-static-nchw-tanh-abs-s1n0", "graph-fp32-two_activations"]
    run = project.pytest(*(f"--case={each}" for each in cases), "-m", "old_plan", "--old-plans=.").run
    assert [each.case for each in run.results.values()] == cases[1:]
