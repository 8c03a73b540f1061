import numpy as np
import pytest
from runs import result, run, timed
from scipy import stats as scipy_stats

from conformance.errors import BadInput
from conformance.results.history import accepted, assess, gates, stats


def regressions(old, new):
    return [change.kind for change in gates.changes(old, new) if change.is_regression]


@pytest.mark.parametrize(
    ("before", "after", "kinds"),
    [
        (result(), result(outcome="failed"), ["failure"]),
        (result(outcome="failed", symptom="bias"), result(outcome="failed", symptom="bias"), []),
        (result(outcome="failed", symptom="bias"), result(outcome="failed", symptom="abort"), ["failure"]),
        (result(), result(outcome="not-run"), ["lost"]),
        (result(), result(outcome="unsupported"), ["lost"]),
        (result(), result("op-other"), ["lost"]),
        (result(check="old_plan"), result(check="old_plan", outcome="not-run"), ["lost"]),
        (result(check="old_plan"), result(check="old_plan", outcome="not-run", definition="edited"), []),
        (result(outcome="not-run"), result("op-other"), []),
        (result(budget_used=0.2), result(budget_used=0.4), ["accuracy"]),
        (result(budget_used=0.001), result(budget_used=0.01), []),
        (result(budget_used=0.4), result(budget_used=0.2), []),
        (result(budget_used=0.2), result(budget_used=0.9, definition="edited"), []),
        (result(plan_bytes=20000), result(plan_bytes=23000), ["plan-size"]),
        (result(plan_bytes=20000), result(plan_bytes=21000), []),
        (result(device_bytes=0), result(device_bytes=2**20), ["memory"]),
        (result(execution="in-engine"), result(execution="hosted"), ["execution"]),
        (timed(100), timed(105), ["latency"]),
        (timed(100), timed(102.5, noise=0), []),  # significant or not, too small
        (timed(100, noise=0.1), timed(105, noise=0.1), []),  # large, but within the noise
        (timed(100), timed(90), []),
    ],
)
def test_gates(before, after, kinds):
    assert regressions(run(1, before), run(2, after)) == kinds


def test_only_like_is_compared_with_like():
    old = run(1, result(budget_used=0.2), timed(100))
    assert regressions(old, run(2, result(budget_used=0.6), timed(100), seed=1)) == []
    assert regressions(old, run(2, timed(100), selection="-m latency")) == []
    found = assess.against(old, run(2, timed(200), gpu="GPU B"), [])
    assert found.baseline is None and "GPU B" in found.notes[0]
    lost = assess.against(old, run(2, result(outcome="not-run"), timed(100), gpu=None), [])
    assert [change.kind for change in lost.regressions] == ["lost"]


def test_one_slowdown_among_a_thousand_noisy_cases_is_the_only_alarm():
    random = np.random.default_rng(0)

    def night(day, slow):
        levels = 100 * random.normal(1, 0.004, 1000) * np.where(np.arange(1000) == 7, slow, 1)
        samples = levels[:, None] * random.normal(1, 0.003, (1000, 5))
        return run(day, *(result(f"op-{i}", "latency", latency_us=list(each)) for i, each in enumerate(samples)))

    assert [change.key[0] for change in gates.changes(night(1, 1), night(2, 1.06))] == ["op-7"]


def test_the_p_value_is_welchs_when_runs_have_no_noise(monkeypatch):
    monkeypatch.setattr(stats, "RUN_NOISE", 0)
    old, new = [10, 11, 10.4, 9.9], [11.2, 12.5, 11.4, 11.9, 13]
    assert stats.p_value(old, new) == pytest.approx(
        scipy_stats.ttest_ind(np.log(old), np.log(new), equal_var=False).pvalue
    )


def test_holm_corrects_for_the_number_of_cases():
    assert stats.holm([0.004], 0.01) == [True]
    assert stats.holm([0.004, 0.5, 0.5], 0.01) == [False] * 3
    assert stats.holm([0.004, 0.5, 0.001], 0.01) == [True, False, True]


def test_steps_are_found_and_noise_and_outliers_are_not():
    random = np.random.default_rng(1)
    for _ in range(50):
        values = random.normal(0, 0.005, 365)
        values[[50, 364]] += 0.3
        assert stats.moves(values, 0.03) == []
        values[100:] += 0.05
        values[300:310] -= 0.1
        assert [move.first for move in stats.moves(values, 0.03)] == [100, 300, 310]


ACCEPTED = (
    "format: 1\nchanges:\n- {baseline: day1, cases: op-*, target: builtin, kinds: latency, up_to: 1.2, reason: safer}\n"
)


def test_an_acceptance_is_bounded_and_lapses_with_its_baseline(tmp_path):
    (tmp_path / "a.yaml").write_text(ACCEPTED)
    rules = accepted.load([tmp_path / "a.yaml"])
    assert assess.against(run(1, timed(100)), run(2, timed(110)), rules).passes_gates
    assert not assess.against(run(1, timed(100)), run(2, timed(130)), rules).passes_gates
    assert not assess.against(run(2, timed(110)), run(3, timed(121)), rules).passes_gates
    assert "matches nothing" in assess.against(run(1, timed(100)), run(2, timed(100)), rules).notes[0]


@pytest.mark.parametrize(("old", "new"), [("1.2", "20%"), ("1.2", "nan"), ("latency", "failure")])
def test_a_mistake_in_an_acceptance_names_its_line(tmp_path, old, new):
    (tmp_path / "a.yaml").write_text(ACCEPTED.replace(old, new))
    with pytest.raises(BadInput, match=r"a\.yaml:3: "):
        accepted.load([tmp_path / "a.yaml"])
