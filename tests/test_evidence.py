"""Checks that could once pass with nothing shown."""

import contextlib
import importlib.util
import subprocess
import sys
from types import SimpleNamespace

import pytest

from conformance.cases.case import Case
from conformance.cases.models import Model
from conformance.checks.registry import perform
from conformance.errors import Finding
from conformance.runtime.machine import Machine
from conformance.stages.case_run import CaseRun
from conformance.system import folders
from conformance.targets.base import Built
from conformance.targets.builtin import Builtin

LERP = "docs/examples/lerp"
LERP_CASE = f"--plugins={LERP}", "--case=lerp-fp16-dyn_n-*"
CPU_CONTRACT = "-m", "contract and not contract_gpu"


def subclass_the_plugin(project, body):
    faulty = f"from conformance.runtime.bindings import trt\nclass Faulty(Lerp):{body}\nCREATORS = [Creator(Faulty)]"
    project.edit(f"{LERP}/plugin.py", "CREATORS = [Creator(Lerp)]", faulty)


def only(outcome, field):
    [value] = {getattr(each, field) for each in outcome.run.results.values()}
    return value


@pytest.mark.new_process
def test_a_users_converter_replaces_ours_and_the_run_says_so(project):
    project.write(
        "mine/convert.py",
        """
        from conformance.convert.registry import converter

        @converter("pad3d")
        def pad3d(graph, node):
            raise ValueError("mine ran")
        """,
    )
    outcome = project.pytest("--plugins=mine", "--case=pad3d-fp32-static-*-lowered", "-m", "convert", "-n1", "-x")
    assert outcome.status == 1 and "ValueError: mine ran" in outcome.output
    assert "mine/convert.py:4 replaces the built-in one" in outcome.run.notes[0]


@pytest.mark.skipif(not importlib.util.find_spec("paddle2onnx"), reason="not-run: Paddle2ONNX is not installed")
def test_fp16_on_paddle2onnx_overflows_as_fp16_does(cli, saved_models):
    arguments = "check", saved_models / "overflow", "--shape=image=1x3x4x8", "--target=paddle2onnx"
    assert cli(*arguments, "--dtype=fp32")[0] == 0
    status, output = cli(*arguments, "--dtype=fp16")
    assert status == 1 and "outside its budget" in output


@pytest.mark.new_process
def test_no_target_passes_fp16_in_fp32_between_casts(project, saved_models):
    project.write(
        "theirs.py",
        """
        import dataclasses, onnx
        from conformance.precision import PRECISIONS
        from conformance.targets.builtin import Builtin
        from conformance.targets.via_onnx import with_ends_in

        class Theirs(Builtin):
            name = "theirs"

            def convert(self, source):
                wide = super().convert(dataclasses.replace(source, precision=PRECISIONS["fp32"]))
                return with_ends_in(onnx.load_from_string(wide), "float32", "float16").SerializeToString()
        """,
    )
    project.write("theirs-1.dist-info/METADATA", "Name: theirs\nVersion: 1\n")
    project.write("theirs-1.dist-info/entry_points.txt", "[conformance.targets]\ntheirs = theirs:Theirs\n")
    model = saved_models / "overflow", "--shape=image=1x3x4x8", "--dtype=fp16", "--results=results.jsonl"
    outcome = project.conformance("check", *model, "--target=theirs")
    assert [outcome.of(check).symptom for check in ("convert", "build")] == ["dtype", "dtype"]
    outcome = project.conformance("check", *model, "--target=paddle-trt", f"--paddle-python={sys.executable}")
    assert (outcome.status, outcome.of("convert").outcome) == (1, "unsupported")


@pytest.mark.parametrize(
    ("exception", "declared", "outcome"),
    [("IndexError", "", "failed"), ("ValueError", "", "failed"), ("ValueError", ", raises=ValueError", "passed")],
)
def test_a_refusal_counts_only_with_a_declared_type(project, exception, declared, outcome):
    project.edit(f"{LERP}/convert.py", "raise Unsupported(", f"raise {exception}(")
    project.edit(f"{LERP}/op.py", "(2, 3, 4, 7)}", "(2, 3, 4, 7)}" + declared)
    assert (
        project.pytest(f"--plugins={LERP}", "--case=lerp-invalid-*", "-m", "convert").of("convert").outcome == outcome
    )


def test_a_plugin_that_crashes_on_bad_shapes_has_not_refused_them(project):
    project.edit(f"{LERP}/plugin.py", 'raise ValueError(f"x and y differ in shape: {shapes}")', "shapes[9]")
    reason = project.pytest(f"--plugins={LERP}", "--case=lerp-invalid-*", *CPU_CONTRACT).of("contract").reason
    assert "broken rule refuses-shapes" in reason and "IndexError" in reason


def test_a_creator_that_crashes_on_a_damaged_payload_has_not_refused_it(project):
    project.mutate("conformance/plugin/payload.py", "class BadPayload(ValueError)", "class Refusal(ValueError)")
    project.mutate("conformance/plugin/payload.py", "def seal(", "BadPayload = Refusal\ndef seal(")
    project.mutate(
        "conformance/plugin/payload.py", 'raise BadPayload("the payload was not', 'raise KeyError("it was not'
    )
    assert "broken rule damaged-payload" in project.pytest(*LERP_CASE, *CPU_CONTRACT).output


def test_refuses_shapes_is_not_run_when_no_bad_shape_reaches_the_plugin(project):
    project.edit(f"{LERP}/op.py", '{"y": (2, 3, 4, 7)}', '{"y": (2, 3, 4, 8)}')  # the valid shape
    outcome = project.pytest(f"--plugins={LERP}", "--case=lerp-invalid-*", *CPU_CONTRACT)
    assert (outcome.status, outcome.of("contract").outcome) == (1, "not-run")


def test_damaged_payload_is_left_unproved_for_a_plugin_that_saves_nothing(project):
    subclass_the_plugin(project, "\n    def get_fields_to_serialize(self): return trt.PluginFieldCollection([])")
    stateless = "class Stateless(Creator):\n    def create_plugin(self, *_): return Faulty(Settings(0.0))\n"
    project.edit(f"{LERP}/plugin.py", "CREATORS = [Creator(", stateless + "CREATORS = [Stateless(")
    outcome = project.pytest(*LERP_CASE, *CPU_CONTRACT)
    assert outcome.status == 0 and "still unproved: damaged-payload was not tried" in outcome.output


def test_a_clone_that_needs_its_original_breaks_the_rule(project):
    body = """
    def __init__(self, settings, shared=None):
        super().__init__(settings)
        self.owns, self.shared = shared is None, shared or [settings]
    def clone(self):
        return Faulty(self.settings, self.shared)
    def __del__(self):
        if vars(self).get("owns"):
            self.shared[0] = Settings(0.0)
    def get_fields_to_serialize(self):
        self.settings = self.shared[0]
        return super().get_fields_to_serialize()"""
    subclass_the_plugin(project, body)
    assert "once its original is destroyed" in project.pytest(*LERP_CASE, *CPU_CONTRACT, "--hosted").output


def test_the_gpu_kit_fails_a_graph_with_no_plugin(workers, records):
    run = CaseRun(workers, Builtin(folders.discover()), Case(records.subject("dcnv2-fp32-batch2"), "lowered"))
    with pytest.raises(Finding, match="has no plugin"):
        run.builder.call(run.target.broken_rules_on_gpu, run.converted, run.source, run.feeds)


@pytest.mark.no_gpu
@pytest.mark.parametrize(
    ("file", "old", "new", "words"),
    [
        (f"{LERP}/lerp.cu", "#include <cuda_fp16.h>", "This is not CUDA.", "lerp.cu does not compile"),
        (f"{LERP}/lerp.cu", "lerp_float16", "lerp_half", "defines no extern"),
        ("plugins/dcnv2/fused.cu", "#include", "not CUDA\n#include", "fused.cu does not compile"),
        ("plugins/dcnv2/plugin.py", "inputs[0].dtype", '"bfloat16"', "kernel is for bfloat16, not float16"),
    ],
)
def test_kernels_are_compiled_without_a_gpu(project, file, old, new, words):
    (project.edit if file.startswith(LERP) else project.mutate)(file, old, new)
    cases = LERP_CASE if file.startswith(LERP) else ["--case=dcnv2-fp16-stride2-plugin"]
    outcome = project.pytest(*cases, "-m", "build", "-x")
    assert outcome.status == 1 and words in only(outcome, "reason")


def test_latency_fails_if_the_worker_lost_its_engines(workers, records):
    answers = {"convert": b"graph", "build": Built(b"plan", 4, ()), "read_timers": []}  # a new worker has no timers
    worker = SimpleNamespace(call=lambda function, *arguments: answers.get(function.__name__))
    scripted = SimpleNamespace(
        builder=lambda _: worker,
        loader=lambda _: worker,
        gpu=lambda alone=False: contextlib.nullcontext(),
        machine=Machine(),
        store=workers.store,
    )
    result = perform(CaseRun(scripted, Builtin(), Case(records.subject("fc-fp32-shared_weight"))), "latency")
    assert (result.outcome, result.symptom) == ("failed", "abort")


def test_a_model_with_a_plugin_is_also_timed_without_it(workers, records):
    routes = []

    def call(function, *arguments):
        if function.__name__ == "convert":
            routes.append(arguments[0].route)
        built = Built(b"plan", 4, (), payloads=[object()] if routes[-1] else [])
        answers = {
            "build": built,
            "run": SimpleNamespace(kernels={}),
            "read_timers": [30.0 if routes[-1] else 40.0] * 5,
        }
        return answers.get(function.__name__, b"graph")

    worker = SimpleNamespace(call=call)
    scripted = SimpleNamespace(
        builder=lambda _: worker,
        loader=lambda _: worker,
        gpu=lambda alone=False: contextlib.nullcontext(),
        machine=Machine(),
        store=workers.store,
    )
    reference = workers.store.get(records.subject("fc-fp32-shared_weight"))
    run = CaseRun(scripted, Builtin(), Case(Model("m", "fp32", reference.saved), "plugin"), reference)
    assert perform(run, "latency").reason == "without plugins it takes 40.0 µs, so this engine takes 0.75 times as long"


def test_adding_a_check_takes_one_file_and_one_line(checkout):
    checkout.write(
        "conformance/checks/plan_size.py",
        """
        from conformance.checks.base import Check
        from conformance.errors import Finding

        def plan_size(run, result):
            if run.built.size > 10:
                raise Finding("error", "the plan is too large")

        CHECK = Check("plan_size", plan_size, needs="builder", applies=lambda target, case: True)
        """,
    )
    checkout.edit("conformance/checks/registry.py", '    "build",\n', '    "build",\n    "plan_size",\n')
    outcome = checkout.pytest("--case=roll-fp32-past_extent", "-m", "plan_size")
    assert outcome.status == 1 and outcome.of("plan_size").reason == "the plan is too large"
    assert "plan_size" in checkout.conformance("doctor").output


def test_the_cache_key_covers_the_code_that_computes_references(pytestconfig):
    from conformance.reference.store import REFERENCE_CODE

    package = pytestconfig.rootpath / "conformance"
    modules = "conformance.reference.in_paddle.calls, conformance.reference.in_paddle.deep"
    code = f"import sys, {modules}; print(*(m.__file__ for n, m in sys.modules.items() if n.startswith('conformance')))"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=pytestconfig.rootpath).split(".py ")
    names = {name.strip().removesuffix(".py").rpartition("conformance/")[2] for name in imported}
    covered = {str(path.relative_to(package))[:-3] for pattern in REFERENCE_CODE for path in package.glob(pattern)}
    others = {name for name in names - covered if not name.startswith("system/")}
    assert others == {"__init__", "errors", "ops/families"}  # definitions cover the last, and the rest compute nothing
