import json
import subprocess
import sys

import pytest

from conformance.ops import op
from conformance.run.select.matrix import may_select

CASE = "--case=dcnv2-fp16-groups2-plugin"


@pytest.mark.no_gpu
def test_gpu_checks_are_not_run_without_one_and_fail_only_when_required(project):
    outcome = project.pytest(CASE)
    outcomes = [(each.check, each.outcome) for each in outcome.run.results.values()]
    assert outcomes == [
        ("convert", "passed"),
        ("build", "passed"),
        ("accuracy", "not-run"),
        ("serialization", "not-run"),
        ("contract", "passed"),
        ("contract_gpu", "not-run"),
    ]
    assert outcome.status == 0 and outcome.output.count("not-run (3): no GPU") == 1
    assert f"report: {project.path / 'results.html'}" in outcome.output
    required = project.pytest(CASE, "--require-gpu")
    assert required.status == 1 and "3 GPU checks could not run" in required.output


def test_hosting_cuts_the_graph_into_engines_around_the_plugin(workers, records):
    from conformance.cases.case import Case
    from conformance.runtime.plan import Plan
    from conformance.stages.case_run import CaseRun
    from conformance.system import folders
    from conformance.targets.builtin import Builtin

    config = next(each for each in records.subjects("dcnv2").values() if "fp16-dyn_nhw-nhwc" in each.id)
    built = CaseRun(workers, Builtin(folders.discover(), hosted=True), Case(config, "plugin")).built
    steps = Plan.unpack(built.saved).steps
    assert [type(step).__name__ for step in steps] == ["EngineStep", "PluginStep", "EngineStep"]
    assert built.execution == "hosted" and b'"channels_last":true' in steps[1].payload.fields[0][2]


def test_collecting_imports_neither_paddle_nor_tensorrt(project):
    code = "import sys, conformance.cli as c; c.main(['run', '--co', '-qq', '-m', 'dcnv2 or graphs'])\n"
    code += "print({name.split('.')[0] for name in sys.modules})"
    imported = project.python("-c", code).output.splitlines()[-1]
    assert "'conformance'" in imported and "'paddle'" not in imported and "tensorrt" not in imported


def test_pytest_counts_only_the_checks_that_will_run(project):
    output = project.pytest("--co", "-m", "dcnv2 and accuracy").output
    assert f"\n{output.count(':accuracy]')}/" in output


def test_markers_select_and_list_shows_it(project):
    listed = json.loads(
        project.conformance("list", "--json", "-m", "dcnv2 and plugin and nhwc and dynamic and bf16").output
    )
    assert listed and all(each["op"] == "dcnv2" and "-bf16-dyn_" in each["case"] for each in listed)
    assert all("-nhwc-" in each["case"] and each["case"].endswith("-plugin") for each in listed)


@pytest.mark.parametrize(
    ("expression", "selected"),
    [
        ("a", True),
        ("b", False),
        ("not a", False),
        ("b or fp16", True),
        ("b and fp16", False),
        ("not (a and fp16)", True),
        ("nhwc_pass", True),  # every record has such a variant
        ("engine_op", False),
        ("not model", True),
        ("", True),
    ],
)
def test_other_ops_are_left_out_only_when_no_case_of_theirs_can_match(expression, selected):
    assert may_select(expression, "a", op("a")(lambda case: None).all_marks, {"a", "b"}) == selected


@pytest.mark.new_process
def test_xdist_records_the_same_results(project):
    cases = "--case=dcnv2-fp16-groups2", "--case=dcnv2-fp32-batch2-lowered"
    parallel, serial = (project.pytest(*cases, *more).run.results for more in (["-n2"], []))
    for key, result in parallel.items():  # a plan's size varies by a few bytes with what its process has built before
        assert (result.plan_bytes or 0) == pytest.approx(serial[key].plan_bytes or 0, rel=1e-3)
        result.plan_bytes = serial[key].plan_bytes
    assert parallel == serial


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["run", "--case=dcnv2-fp16-group2-plugin"], "did you mean dcnv2-fp16-groups2-plugin"),
        (["run", "--target=nothing"], "no target 'nothing'"),
        (["run", "--shard=0/2"], "I from 1 to N"),
        (["run", "--plugins=missing"], "missing does not exist"),
        (["run", CASE, "--results=conftest.py"], "will not be overwritten"),
        (["run", "--resume"], "needs --results"),
        (["run", "--target=paddle-trt", "--paddle-python=nothing"], "cannot run nothing"),
        (["run", CASE, "-k", "no_such_case", "-n", "1"], "select no case"),
        (["list", "--tier=weekly"], "there is no tier 'weekly'"),
        (["bundle", "-o", "b.zip", "-k", "no_such_case"], "select no case"),
    ],
)
def test_bad_usage_exits_2_with_the_cause(project, arguments, message):
    project.write("conftest.py", "pytest_plugins = []")
    outcome = project.conformance(*arguments)
    assert outcome.status == 2 and message in outcome.output and "Traceback" not in outcome.output
    assert "pytest_plugins" in (project.path / "conftest.py").read_text()


@pytest.mark.no_gpu
def test_doctor_says_what_can_run_and_what_is_missing(project):
    lines = [" ".join(line.split()) for line in project.conformance("doctor").output.splitlines()]
    assert "build can run" in lines
    assert any(line.startswith("accuracy cannot run: no GPU") for line in lines)
    assert "latency cannot run, for the same reason as accuracy" in lines


def test_other_pytest_runs_are_left_alone(tmp_path):
    (tmp_path / "conftest.py").write_text("def pytest_addoption(parser):\n    parser.addoption('--bundle')\n")
    (tmp_path / "test_mine.py").write_text(
        "import sys\ndef test(pytestconfig):\n"
        "    assert pytestconfig.invocation_params.args == ('--bundle', 'x')\n"
        "    assert not hasattr(pytestconfig.option, 'tier') and 'conformance.suite.plugin' not in sys.modules\n"
    )
    assert subprocess.run([sys.executable, "-m", "pytest", "--bundle", "x"], cwd=tmp_path).returncode == 0
    assert not (tmp_path / ".conformance").exists()


@pytest.mark.new_process
def test_under_xdist_a_model_goes_first_and_what_needs_the_gpu_alone_last(project):
    cases = ["engines-fp32-large-plugin", "sum-int32-past_int32", "transformer-fp16-static-width256"]
    outcome = project.pytest(*(f"--case={case}" for case in cases), "-m", "convert or engine_memory", "-n", "1")
    order = [(each.op, each.check) for each in outcome.run.results.values()]
    assert (order[0], order[-1]) == (("transformer", "convert"), ("engines", "engine_memory"))


def test_doctor_sees_both_builds_of_paddle_and_prints_the_repair(project, monkeypatch):
    assert "both installed" not in project.conformance("doctor").output
    project.write("site/paddlepaddle_gpu-3.3.0.dist-info/METADATA", "Name: paddlepaddle-gpu\nVersion: 3.3.0\n")
    monkeypatch.syspath_prepend(project.path / "site")
    said = project.conformance("doctor").output
    assert "both installed" in said and "pip install paddlepaddle-gpu==3.3.0" in said
