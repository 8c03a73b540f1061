"""Generated graphs: drawing them, reducing those that fail, and what is handed over for each cause."""

import shlex

import numpy as np
import pytest
from project import InNewProcesses
from runs import result

from conformance.cases.graphs import steering
from conformance.cases.graphs.subjects import Draw
from conformance.cases.point import FedProgram
from conformance.explain.reducer import Reduction
from conformance.explain.shrinking import Shrinker
from conformance.inputs import arrays
from conformance.precision import PRECISIONS
from conformance.program import listing
from conformance.reference import saved_model
from conformance.results import files

GRAPH = "graph-fp32-static-nchw-tanh-abs-s1n1"
WRONG_ABS = """
from conformance.convert.registry import converter

@converter("abs")
def convert(graph, node):
    return graph.term(node.inputs[0]) + 1
"""


def test_a_seed_always_gives_the_same_ids_and_more_graphs_only_add_to_them(records):
    few, many, other = (list(steering.choose(records.ops, *each)) for each in ((1, 20), (1, 400), (2, 20)))
    assert few == many[:20] and [graph.first for graph in few] != [graph.first for graph in other]
    assert [Draw.parse(str(graph)) for graph in many] == many
    assert len({graph.dtype for graph in many}) == 7 and len({(graph.first, graph.second) for graph in many}) == 400


def test_pairs_that_earlier_runs_had_are_not_chosen_again(records):
    seen, first = steering.Seen(), list(steering.choose(records.ops, 1, 50))
    kinds = {name: record.saved_as or name for name, record in records.ops.items()}
    seen.add(((kinds[graph.first], kinds[graph.second]) for graph in first), ())
    second = steering.choose(records.ops, 1, 50, seen)
    assert seen.pairs.isdisjoint((kinds[graph.first], kinds[graph.second]) for graph in second)


@pytest.mark.new_process
def test_graphs_travel_in_a_bundle_and_replay_by_their_ids(project):
    assert project.conformance("bundle", "-m", "graphs", "--graphs=4", "--seed=5", "-j1", "-o", "b.zip").status == 0
    (project.path / "paddle.py").write_text("raise SystemExit('Paddle was imported')")
    bundled = project.pytest("--bundle=b.zip", "-m", "graphs and convert").run
    assert bundled.counts() == {"passed": 4}
    (project.path / "paddle.py").unlink()
    project.environment["CONFORMANCE_CACHE"] = str(project.path / "empty cache")
    one = next(iter(bundled.results.values()))
    again = project.pytest("--case", one.case, "--seed=5", "-m", "convert").of("convert")
    assert (again.op_pairs, again.budget_used) == (one.op_pairs, one.budget_used)


def test_a_night_with_new_graphs_does_not_miss_those_of_the_night_before(project):
    cases = []
    for seed, more in ((1, ["--first-run"]), (2, [])):
        drawn = ("--graphs=2", f"--graph-seed={seed}", "--steer-by=history")
        cases.append({case for case, _, _ in project.pytest("-m", "graphs and convert", *drawn).run.results})
        published = project.conformance("publish", "results.jsonl", "--history=history", "-o", "out", *more)
        assert published.status == 0, published.output
    assert len(cases[0] | cases[1]) == 4 and "Nothing is new" in published.output


def drawn_with_one_refusal():
    from unittest import mock

    from conformance.cases.graphs.subjects import Draw, GeneratedGraph
    from conformance.reference.in_paddle import drawing

    graph = GeneratedGraph(Draw.parse(GRAPH), "")
    with mock.patch.object(drawing, "_trace_whole", side_effect=[None, drawing.Misfit, None]):
        return [repr(drawing.recipe((), graph)) for _ in range(2)]


def test_a_draw_that_paddle_refuses_only_as_a_whole_is_made_again(workers):
    plain, made_again = workers.store.call(drawn_with_one_refusal)
    assert plain != made_again


def test_a_failure_becomes_a_small_fixed_case_a_report_and_a_rule_for_it_alone(project):
    project.write("mine/convert.py", WRONG_ABS)
    chosen = ("--plugins=mine", "-m", "convert")
    assert project.pytest(*chosen, "--case", GRAPH, "--no-reduce").of("convert").symptom == "mismatch"
    assert project.conformance("reduce", "results.jsonl", "--plugins=mine", "-o", "causes", "-j1").status == 0
    [cause] = (project.path / "causes").iterdir()
    report = (cause / "report.md").read_text()
    assert cause.name[:-7] == "abs" and "Paddle has" in report and "polygraphy run" in report

    handed_over = (f"--regressions={cause}/regressions.yaml", f"--known-failures={cause}/known-failures.yaml")
    other = GRAPH.replace("abs", "relu")
    cases = [f"--case={case}" for case in (f"graph-fp32-{cause.name}", GRAPH, other)]
    assert project.pytest(*chosen, *handed_over, *cases).run.counts() == {"known": 2, "passed": 1}
    project.write("mine/convert.py", WRONG_ABS.replace("abs", "relu"))
    assert project.pytest(*chosen, *handed_over, cases[2], "--no-reduce").run.counts() == {"failed": 1}


@pytest.mark.parametrize(("faulty", "outcome"), [("abs", "known"), ("tanh", "failed")])
def test_a_rule_excuses_a_graph_with_its_ops_only_if_the_fault_is_in_them(project, faulty, outcome):
    project.write("mine/convert.py", WRONG_ABS.replace("abs", faulty))
    rule = "name: a, cases: graph-*, ops: abs, target: builtin, checks: convert, symptom: mismatch, most_error: 99"
    project.write("rules.yaml", f"{{format: 1, rules: [{{{rule}, reason: It adds 1.}}]}}")
    options = "--plugins=mine", "--known-failures=rules.yaml", "--no-reduce", "-m", "convert", "--case", GRAPH
    found = project.pytest(*options).of("convert")
    assert (found.outcome, found.op_pairs) == (outcome, [faulty])


def test_a_failure_on_a_host_with_no_paddle_is_reduced_in_rounds(project, tmp_path):
    """The other host stands in for a GPU: only it has the fault, and its results name another GPU."""
    host = InNewProcesses(tmp_path / "host", None)
    host.write("paddle.py", "raise SystemExit('Paddle was imported')")
    host.write("mine/convert.py", WRONG_ABS)
    project.conformance("bundle", "--case", GRAPH, "-j1", "-o", "b.zip")
    run = host.pytest("--plugins=mine", f"--bundle={project.path}/b.zip", "-m", "graphs and convert").run
    run.environment["gpu"] = "another GPU"
    files.write(project.path / "first.jsonl", run, "failed")
    said = project.conformance("reduce", "first.jsonl", "-o", "causes", "-j1").output
    for _ in range(12):
        if "run: conformance" not in said:
            break
        command = shlex.split(said.partition("run: conformance")[2].splitlines()[0])
        host.conformance(
            *(project.path / "causes" / word if word == "round.zip" else word for word in command), "--plugins=mine"
        )
        said = project.conformance("reduce", host.path / "round.jsonl", "-o", "causes", "-j1").output
    assert "mismatch in convert on builtin: abs (1 failing)" in said
    assert [path.name[:-7] for path in (project.path / "causes").iterdir()] == ["abs"]


def test_a_host_with_no_paddle_proposes_a_program_that_one_round_confirms(project, tmp_path):
    host = InNewProcesses(tmp_path / "host", None)
    host.write("sitecustomize.py", "import sys; sys.modules['paddle'] = None")
    host.environment["PYTHONPATH"] = str(host.path)
    host.write("mine/convert.py", WRONG_ABS)
    project.conformance("bundle", "--case", GRAPH, "-j1", "-o", "b.zip")
    given = ("--plugins=mine", f"--bundle={project.path}/b.zip")
    host.pytest(*given, "-m", "graphs and convert")
    assert f"{GRAPH}: proposes abs\n" in host.conformance("reduce", "results.jsonl", *given, "-o", "out", "-j1").output
    assert "round.zip holds" in project.conformance("reduce", host.path / "out/state.zip", "-o", "causes", "-j1").output
    round_zip = project.path / "causes/round.zip"
    host.conformance("check", round_zip, "--checks=convert", "--results=round.jsonl", "--plugins=mine")
    said = project.conformance("reduce", host.path / "round.jsonl", "-o", "causes", "-j1", "--finish").output
    assert "mismatch in convert on builtin: abs (1 failing)" in said


def test_the_reducer_leaves_out_no_op_that_keeps_the_values_finite(workers, tmp_path):
    paddle = pytest.importorskip("paddle", reason="not-run: Paddle is not installed")
    from conformance.reference.in_paddle import export

    feeds = {"x": np.array([-2.0, 3.0], "float32")}
    model = saved_model.load(export.save(lambda x: paddle.sin(x).abs().sqrt().isnan(), feeds, tmp_path), workers.store)
    points = [arrays.from_arrays(model.inputs, feeds, PRECISIONS["fp32"], "inputs")]
    shrinker = Shrinker(FedProgram(model.program, [], points), workers.store, "float32")
    smaller = [shrinker.make(move) for move in shrinker.moves() if move[0] == "bypass"]
    pairs = [listing.op_pairs(each.program) for each in smaller if each]
    assert pairs == [["abs > sqrt", "sqrt > isnan"], ["abs > isnan", "sin > abs"]]


@pytest.mark.parametrize(
    ("changed", "is_same"),
    [
        ({"budget_used": 20.0}, True),
        ({"budget_used": 1.1}, False),
        ({"symptom": "abort"}, False),
        ({"outcome": "passed"}, False),
    ],
)
def test_the_reducer_keeps_only_the_same_failure(changed, is_same):
    fields = {"outcome": "failed", "symptom": "mismatch", "reason": "output 0 is wrong", "budget_used": 500.0}
    assert Reduction(result(**fields), None, None, {}).is_kept_by(result(**fields | changed)) == is_same
