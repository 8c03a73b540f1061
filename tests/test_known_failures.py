import pytest

from conformance.checks.result import Result
from conformance.errors import BadInput
from conformance.results import known_failures

WRONG_RELU = """
from conformance.convert.registry import converter

@converter("relu")
def convert(graph, node):
    return graph.term(node.inputs[0]) + 1
"""
TEXT = """\
format: 1
rules:
  - name: a-fault
    cases: dcnv2-fp16-*
    target: builtin
    checks: [convert, accuracy]
    versions: {tensorrt-rtx: ">=1.4,<1.10", tensorrt: "==10.*"}
    symptom: mismatch
    reason: because
"""


def load(tmp_path, text=TEXT, encoding="utf-8"):
    (tmp_path / "k.yaml").write_bytes(text.encode(encoding))
    return known_failures.load([tmp_path / "k.yaml"], ["builtin"])


@pytest.mark.parametrize(
    ("case", "version", "before", "after"),
    [
        ("dcnv2-fp16-x", "tensorrt-rtx 1.6.1.120", ("failed", "mismatch"), ("known", "mismatch")),
        ("dcnv2-fp16-x", "tensorrt 10.9", ("failed", "mismatch"), ("known", "mismatch")),
        ("dcnv2-fp16-x", "tensorrt 11.0", ("failed", "mismatch"), ("failed", "mismatch")),
        ("dcnv2-fp16-x", "tensorrt-rtx 1.10", ("failed", "mismatch"), ("failed", "mismatch")),
        ("dcnv2-fp32-x", "tensorrt-rtx 1.6", ("failed", "mismatch"), ("failed", "mismatch")),
        ("dcnv2-fp16-x", "tensorrt-rtx 1.6", ("failed", "abort"), ("failed", "abort")),
        ("dcnv2-fp16-x", "tensorrt-rtx 1.6", ("passed", None), ("failed", "unexpected-pass")),
        ("dcnv2-fp16-x", "tensorrt-rtx 1.6", ("not-run", None), ("not-run", None)),
    ],
)
def test_a_rule_excuses_only_its_own_failure(tmp_path, case, version, before, after):
    result = Result(case, "d", "dcnv2", "builtin", "accuracy", before[0], symptom=before[1])
    known_failures.apply(load(tmp_path), result, dict(zip(("edition", "tensorrt"), version.split(), strict=True)))
    assert (result.outcome, result.symptom) == after


@pytest.mark.parametrize(
    ("gpu", "outcome"), [("NVIDIA H100 80GB", "failed"), ("NVIDIA L4", "passed"), (None, "passed")]
)
def test_a_rule_for_some_gpus_expects_nothing_of_others(tmp_path, gpu, outcome):
    result = Result("dcnv2-fp16-x", "d", "dcnv2", "builtin", "accuracy", "passed")
    rules = load(tmp_path, TEXT + '    gpus: ["*H100*", "*H200*"]\n')
    known_failures.apply(rules, result, {"edition": "tensorrt", "tensorrt": "10.9", "gpu": gpu})
    assert result.outcome == outcome


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("symptom:", "sympton:", ":8: .*did you mean 'symptom'"),
        ("mismatch", "wrong", ":8: 'wrong' is not known"),
        ("    reason: because\n", "", ":3: 'reason' is missing"),
        (">=1.4,<1.10", "1.4", ":7: .*not a version range"),
        ("accuracy]", "acuracy]", ":6: .*did you mean 'accuracy'"),
        ("builtin", "other", ":5: "),
        ("dcnv2-fp16-*", "*-fp16", ":4: not valid YAML.*needs quotes"),
        ("    target", "\ttarget", ":5: not valid YAML"),
        ("    target", "    cases: x\n    target", ":5: 'cases' is given twice"),
        ("format: 1", "format: 2", ":1: the file has format 2"),
        (TEXT, "", ":1: the file is empty"),
        ("because\n", "because\n" + TEXT.split("\n", 2)[2], ":10: the name 'a-fault' is taken"),
    ],
)
def test_a_mistake_is_reported_with_its_line(tmp_path, old, new, message):
    with pytest.raises(BadInput, match="k.yaml" + message):
        load(tmp_path, TEXT.replace(old, new))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_files_saved_on_windows_load(tmp_path, encoding):
    assert load(tmp_path, TEXT.replace("\n", "\r\n"), encoding) == load(tmp_path)


@pytest.mark.parametrize(
    ("pair", "symptom", "used", "outcome"),
    [
        ("batch_norm > tanh", "noise", 3.0, "known"),
        ("add > tanh", "mismatch", 21.0, "failed"),
        ("exp > tanh", "mismatch", 3.0, "failed"),
        ("add > tanh", "shape", None, "failed"),
    ],
)
def test_a_rule_for_a_small_error_excuses_no_gross_one(tmp_path, pair, symptom, used, outcome):
    rules = load(tmp_path, TEXT + "    ops: add|batch_norm > tanh\n    most_budget: 20\n")
    result = Result("dcnv2-fp16-x", "d", "dcnv2", "builtin", "accuracy", "failed", symptom=symptom, op_pairs=[pair])
    result.budget_used = used
    known_failures.apply(rules, result, {"edition": "tensorrt", "tensorrt": "10.9"})
    assert result.outcome == outcome


def test_a_line_narrows_a_rule_to_ops_with_certain_attributes(project):
    rule = "  - {{name: r, cases: graph-*, target: builtin, checks: convert, symptom: mismatch, reason: x, "
    rule += "most_error: 10, line: '{}'}}"
    wrong = project.spoil("scale", "result * 1.5")

    def run(line):
        (project.path / "mine.yaml").write_text("format: 1\nrules:\n" + rule.format(line))
        chosen = ("--case=graph-fp32-unsqueezed_gather", wrong, "-m", "convert", "--no-reduce")
        return project.pytest(*chosen, "--known-failures=mine.yaml")

    assert run(r"scale\(t2, 0\.6").of("convert").outcome == "known"
    assert run(r"scale\(t2, 0\.7").of("convert").outcome == "failed"
    assert "mine.yaml:3: this is not a regular expression" in run("scale(").output


@pytest.mark.parametrize("from_bundle", [False, True])
def test_a_line_may_ask_for_the_extents_of_the_first_run(project, from_bundle):
    rule = "  - {{name: r, cases: graph-*, target: builtin, checks: convert, symptom: mismatch, reason: x, "
    rule += "most_error: 10, line: '{}'}}"
    project.write("mine/convert.py", WRONG_RELU)
    chosen = ["--case=graph-fp16-dynamic_gate", "--plugins=mine", "-m", "convert"]
    if from_bundle:
        project.conformance("bundle", *chosen, "-j1", "-o", "b.zip")
        chosen.append("--bundle=b.zip")

    def outcome(line):
        (project.path / "mine.yaml").write_text("format: 1\nrules:\n" + rule.format(line))
        return project.pytest(*chosen, "--no-reduce", "--known-failures=mine.yaml").of("convert").outcome

    assert outcome(r"\[2, 20, 8\] = matmul") == "known"
    assert outcome(r"\[3, 21, 8\] = matmul") == "failed"  # those are the second run's


def test_a_fault_that_depends_on_the_data_may_be_absent(tmp_path):
    result = Result("dcnv2-fp16-x", "d", "dcnv2", "builtin", "accuracy", "passed")
    known_failures.apply(
        load(tmp_path, TEXT + "    sometimes: true\n"), result, {"edition": "tensorrt", "tensorrt": "10.9"}
    )
    assert result.outcome == "passed"


def test_a_run_reports_known_unexpected_and_stale_rules(project):
    rule = "  - {{name: {}, cases: {}, target: builtin, checks: convert, symptom: mismatch, reason: injected}}\n"
    rules = [("wrong", "dcnv2-fp32-batch2-*"), ("passes", "dcnv2-fp16-batch2-*"), ("stale", "dcnv2-gone")]
    (project.path / "mine.yaml").write_text("format: 1\nrules:\n" + "".join(rule.format(*each) for each in rules))
    wrong = project.spoil("scale", "result * 1.0001")
    outcome = project.pytest("--case=dcnv2-fp*-batch2-lowered", wrong, "-m", "convert", "--known-failures", "mine.yaml")
    assert outcome.of("convert", "fp32").outcome == "known"
    assert outcome.of("convert", "fp16").symptom == "unexpected-pass"
    assert "mine.yaml:5) matches no case" in outcome.output
    assert outcome.status == 1


@pytest.mark.parametrize(
    ("reason", "pairs", "outcome"),
    [
        ("layer 17 has no\n kernel", ["conv2d > relu", "relu > exp"], "known"),
        ("out of range", ["conv2d > relu"], "failed"),
        ("layer 17 has no kernel", ["relu > conv2d"], "failed"),
    ],
)
def test_a_rule_can_ask_for_a_message_and_for_ops_and_hold_an_address(tmp_path, reason, pairs, outcome):
    more = "    message: layer * has no kernel\n    ops: conv2d > relu\n    url: https://example.org/1\n"
    result = Result("dcnv2-fp16-x", "d", "dcnv2", "builtin", "accuracy", "passed", op_pairs=pairs)
    result.fail("mismatch", reason)
    known_failures.apply(load(tmp_path, TEXT + more), result, {"edition": "tensorrt", "tensorrt": "10.9"})
    assert (result.outcome, result.rule_url) == (outcome, "https://example.org/1" if outcome == "known" else None)
