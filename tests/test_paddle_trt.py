"""The `paddle-trt` target, as far as it goes with no GPU.

CONFORMANCE_TEST_PADDLE_PYTHON names an interpreter with paddlepaddle-gpu 2.6.2. CONFORMANCE_TEST_PADDLE3_PYTHONS names
interpreters with earlier releases of Paddle 3.x, separated as in PATH. tox supplies both.
"""

import ctypes
import ctypes.util
import dataclasses
import importlib.machinery
import json
import os
import re
import sys
import tempfile
import textwrap
import types
from pathlib import Path

import numpy as np
import pytest
from project import ROOT

from conformance.cases.case import Case
from conformance.cases.ops import subjects
from conformance.checks.registry import perform
from conformance.errors import BadInput, Crash, Finding, Unsupported, fatal_if_storage
from conformance.program import pir
from conformance.stages.case_run import CaseRun
from conformance.system import archive, folders
from conformance.targets import paddle_trt
from conformance.targets.builtin import Builtin
from conformance.targets.in_paddle import environment
from conformance.targets.paddle_trt import PaddleTrt
from conformance.targets.paddle_trt_runner import count

PYTHON = os.environ.get("CONFORMANCE_TEST_PADDLE_PYTHON")
needs_2_6 = pytest.mark.skipif(not PYTHON, reason="not-run: CONFORMANCE_TEST_PADDLE_PYTHON names no interpreter")
EARLIER_3 = list(filter(None, os.environ.get("CONFORMANCE_TEST_PADDLE3_PYTHONS", "").split(os.pathsep))) or [
    pytest.param(None, marks=pytest.mark.skip(reason="not-run: CONFORMANCE_TEST_PADDLE3_PYTHONS names no interpreter"))
]
on_earlier_3 = pytest.mark.parametrize("python", EARLIER_3)
on_every_3 = pytest.mark.parametrize("python", [pytest.param(sys.executable, id="own"), *EARLIER_3])

CASES = ["conv2d-fp32-same_with_dilation", "pool2d-fp16-ceil_dynamic", "dcnv2-fp32-batch2", "fc-fp32-shared_weight"]
STAND_IN = f"sys.path.append({str(ROOT / 'tests')!r}); import paddle_converter; paddle_converter.install()"


def outcomes(project, python, cases=CASES):
    run = project.pytest("--target=paddle-trt", f"--paddle-python={python}", *(f"--case={case}" for case in cases)).run
    return run, {(each.check, each.outcome, each.reason) for each in run.results.values()}


@pytest.fixture
def target_in(monkeypatch):
    """Make a target to call in this process. Its interpreter runs `prelude` before it serves requests."""
    targets = []

    def make(python, prelude=""):
        monkeypatch.setattr(paddle_trt, "_IMPORT_RUNNER", f"{paddle_trt._IMPORT_RUNNER}{textwrap.dedent(prelude)}\n")
        targets.append(PaddleTrt(paddle_python=Path(python)))
        return targets[-1]

    yield make
    for target in targets:
        target._python().close()


@pytest.fixture
def run_of(workers, records):
    return lambda target, case: CaseRun(workers, target, Case(records.subject(case)))


@pytest.fixture(scope="module")
def integer_divisions(records):
    """The cases that divide by zero if their inputs are zeros."""
    every = (each for op in ("floor_divide", "remainder") for each in subjects(records.ops[op], lock_of(op)))
    plain = (each for each in every if each.in_tier("pr") and not each.variant)
    cases = [each.id for each in plain if each.axes["dtype"] in ("int32", "int64")]
    assert len(cases) > 10
    return cases


def lock_of(op):
    return ROOT / f"fixtures/matrix/{op}.lock"


def files_of(packed):
    return archive.unpack("paddle-trt model", 1, packed, "the model")["files"]


def packed(files):
    return archive.pack("paddle-trt model", 1, {"files": files, "storage": "float32"})


def edited(converted, edit):
    """Return the conversion after `edit` has changed its program's list of ops."""
    files = files_of(converted)
    document = json.loads(files["model.json"])
    edit(pir.ops_of(document))
    return packed({**files, "model.json": json.dumps(document).encode()})


def op_of(ops, kind):
    return next(op for op in ops if pir.kind_of(op) == kind)


# What keeps the target from building


def test_a_paddle_without_tensorrt_runs_only_convert(project):
    _, seen = outcomes(project, sys.executable, CASES[1:3])
    assert {(check, outcome) for check, outcome, _ in seen if check == "convert"} == {("convert", "passed")}
    assert all("built without TensorRT" in reason for check, _, reason in seen if check != "convert")


def test_an_interpreter_without_paddle_is_bad_input(tmp_path):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" -S "$@"\n')  # -S hides every installed package
    python.chmod(0o755)
    with pytest.raises(BadInput, match=r"does not import Paddle \(ModuleNotFoundError: No module named"):
        PaddleTrt(paddle_python=python).version()


def test_a_paddle_that_dies_on_the_gpu_is_one_reason(target_in, tmp_path):
    python = tmp_path / "python"  # a path of its own, since the answer is cached by path
    python.write_text(f'#!/bin/sh\nexec "{sys.executable}" "$@"\n')
    python.chmod(0o755)
    target = target_in(python, "def about():\n    sys.exit('no kernel image')\nrunner.about = about")
    assert "fails as it starts on the GPU (no kernel image): install" in target.obstacles(None)[0]
    assert target.version().startswith("3.")


@pytest.mark.parametrize(
    ("flaw", "reason"),
    [
        ({}, None),
        ({"converter": False}, r"has no paddle\.tensorrt: install a paddlepaddle-gpu"),
        ({"bindings": None}, "needs Python's tensorrt, which does not import .*: install the tensorrt package"),
        ({"bindings": "11.1.0.7"}, r"needs Python's tensorrt 8\.5 to 10\.x, and finds 11\.1\.0\.7: install"),
        ({"missing": "libnvinfer_plugin.so"}, r"LD_LIBRARY_PATH.* link it to their libnvinfer_plugin\.so\.10$"),
        ({"missing": "libnvinfer.so"}, r"cannot open libnvinfer\.so .* TensorRT 10\.5 on LD_LIBRARY_PATH"),
        ({"library": (8, 6, 1)}, r"another TensorRT than the 8\.6 that it finds: put"),
        ({"library": (101, 3, 2)}, r"tensorrt 10\.5\.0 but libnvinfer\.so 10\.13: install the same version"),
        ({"input": lambda min_input_shape: None}, "takes no warm-up data"),
    ],
)
def test_what_a_gpu_host_lacks_is_one_reason_with_its_remedy(monkeypatch, flaw, reason):
    paddle = pytest.importorskip("paddle", reason="not-run: Paddle is not installed")
    sound = {"converter": True, "bindings": "10.5.0", "library": (100, 5, 0), "input": lambda warmup_data: None}
    host = types.SimpleNamespace(**{**sound, "missing": None, **flaw})

    def open_library(name):
        if name == host.missing:
            raise OSError(f"{name}: cannot open shared object file")

    def runtime_version():
        if host.missing == "libnvinfer.so":
            raise RuntimeError("(NotFound) TensorRT is needed")
        return host.library

    monkeypatch.setattr(environment, "gpu_problem", lambda: None)
    monkeypatch.setattr(paddle.inference, "get_trt_compile_version", lambda: (10, 5, 0))
    monkeypatch.setattr(paddle.inference, "get_trt_runtime_version", runtime_version)
    monkeypatch.setattr(ctypes, "CDLL", open_library)
    monkeypatch.setitem(sys.modules, "tensorrt", host.bindings and types.SimpleNamespace(__version__=host.bindings))
    if host.converter:
        for name in ("paddle.tensorrt", "paddle.tensorrt.export"):
            module = types.SimpleNamespace(__spec__=importlib.machinery.ModuleSpec(name, None), Input=host.input)
            monkeypatch.setitem(sys.modules, name, module)
    lack = environment.about()["lack"]
    assert re.search(reason, lack) if reason else lack is None


@pytest.mark.parametrize(
    ("precision", "capability", "reason"),
    [
        ("tf32", (7, 5), "no TF32"),
        ("fp16", (6, 1), "no fast fp16"),
        ("bf16", (9, 0), "builds no engine in bf16"),
    ],
)
def test_a_precision_that_paddle_would_not_build_is_unsupported(target_in, run_of, precision, capability, reason):
    gpu = f"import paddle; paddle.device.cuda.get_device_capability = lambda: {capability}"
    target = target_in(sys.executable, f"{STAND_IN}; {gpu}")
    run = run_of(target, f"conv2d-{precision}-same_with_dilation")
    with pytest.raises(Unsupported, match=reason):
        target.build(run.converted, run.source)


# Failures in the runner


@pytest.mark.parametrize(
    ("failure", "symptom", "crash", "text"),
    [
        ("[][0]", "error", "LookupError", "IndexError: list index out of range"),
        ("{}['stride']", "error", "KeyError", "KeyError: 'stride'"),
        ("paddle.gather(paddle.ones([2]), paddle.to_tensor([5]))", "error", None, "IndexError: (OutOfRange)"),
        ("paddle.ones([2]).reshape([3])", "error", None, "ValueError: (InvalidArgument)"),
        ("print('[TRT] [E] bad stride', flush=True); assert 0, 'Failed to build engine.'", "error", None, "bad stride"),
        ("raise OSError('(External) CUDA error(700), illegal (at /a.cc:1)')", "cuda-error", None, "illegal"),
        ("raise MemoryError('Out of memory error on GPU 0. (at /a.cc:1)')", "out-of-memory", None, "GPU 0"),
        ("import os; os._exit(3)", "abort", None, "died (status 3)"),
    ],
)
def test_only_paddles_own_errors_count_as_refusals(target_in, records, failure, symptom, crash, text):
    python = target_in(sys.executable, f"def run():\n    import paddle; {failure}\nrunner.run = run")._python()
    with pytest.raises(Finding) as raised:
        python.ask("run")
    assert raised.value.symptom == symptom and text in raised.value.message
    assert isinstance(raised.value, Crash) == bool(crash)
    assert records.subject("dcnv2-invalid-weight_range").invalid.is_refusal(raised.value) == (not crash)
    assert not crash or crash in raised.value.type_names


def test_a_failure_leaves_no_state_for_the_next_case(target_in):
    prelude = """
        import os
        def run(fail):
            return 1 // (not fail) and os.getpid()
        runner.run = run
    """
    python = target_in(sys.executable, prelude)._python()
    first = python.ask("run", fail=False)
    assert python.ask("run", fail=False) == first
    with pytest.raises(Crash):
        python.ask("run", fail=True)
    assert python.ask("run", fail=False) != first


def test_a_full_disk_is_not_blamed_on_paddle(target_in):
    prelude = "def run():\n    open('/dev/full', 'wb', 0).write(b'x')\nrunner.run = run"
    with pytest.raises(OSError) as raised:
        target_in(sys.executable, prelude)._python().ask("run")
    assert "No space left" in str(fatal_if_storage(raised.value))


# Engines in Paddle 3.x


class FallsBack(Builtin):
    def build(self, converted, source):
        return dataclasses.replace(
            super().build(converted, source), **count(["feed", "tensorrt_engine", "roll", "fetch"])
        )


def test_an_op_that_fell_back_never_passes(run_of):
    result = perform(run_of(FallsBack(folders.discover()), "roll-fp32-past_extent"), "build")
    assert (result.outcome, result.engine_ops, result.fallback_ops) == ("unsupported", 1, 1) and "roll" in result.reason


def test_a_build_without_an_engine_never_passes(target_in, run_of):
    folded = "runner.paddle3.build = lambda *arguments: runner.count(['data', 'full', 'fetch'])"
    target = target_in(sys.executable, f"{STAND_IN}; {folded}")
    run = run_of(target, "roll-fp32-past_extent")
    with pytest.raises(Unsupported, match="built no engine"):
        target.build(run.converted, run.source)


@on_every_3
def test_real_engine_ops_are_read_while_garbage_is_collected(target_in, tmp_path, python):
    prelude = """
        import gc, paddle
        def run(folder):
            with paddle.pir_utils.IrGuard(), paddle.static.program_guard(paddle.static.Program()):
                x = paddle.static.data("x", [-1, 3], "float32")
                [inner] = paddle_converter.engine_op(folder + "/first", [x], [x])
                like = [x, paddle.argmax(x, 1), x > 0]
                outputs = paddle_converter.engine_op(folder + "/second", [paddle.lgamma(inner)], like)
                paddle.static.save_inference_model(folder + "/trt", [x], outputs, paddle.static.Executor())
            name = paddle.pir.Operation.name
            def name_after_collection(op):
                gc.collect()
                return name(op)
            paddle.pir.Operation.name = name_after_collection
            return runner.paddle3.collect_engines(folder)
        runner.run = run
    """
    for name in ("first", "second"):
        (tmp_path / name).write_text(name)
    built = target_in(python, STAND_IN + textwrap.dedent(prelude))._python().ask("run", folder=str(tmp_path))
    assert (built["engine_ops"], built["fallbacks"]) == (2, ["lgamma"])
    assert built["outputs"] == ["float32", "int64", "bool"]
    assert [(tmp_path / name).read_text() for name in built["engines"]] == ["first", "second"]


@on_every_3
def test_the_converter_gets_each_cases_shapes_and_precision(target_in, run_of, monkeypatch, tmp_path, python):
    monkeypatch.setenv("HOME", str(tmp_path))
    target = target_in(python, STAND_IN)
    for case, precision in [("pool2d-fp16-ceil_dynamic", "FP16"), ("subtract-fp32-dyn_nd-leading-large", "FP32")]:
        run = run_of(target, case)
        reversed_dtypes = dict(reversed(run.source.dtypes.items()))  # only the program's own order may count
        built = target.build(run.converted, dataclasses.replace(run.source, dtypes=reversed_dtypes))
        plan = files_of(built.saved)["engine0.trt"]
        assert json.loads(plan) == {"ranges": json.loads(json.dumps(run.source.shapes)), "precision": precision}
        assert (built.size, built.engine_ops, built.fallbacks) == (len(plan), 1, [])
        assert built.output_dtypes == [run.precision.storage]
    assert not (tmp_path / ".pp_trt_cache").exists()


@on_every_3
def test_3_warms_up_integer_divisions_with_their_own_inputs(target_in, run_of, integer_divisions, python):
    target = target_in(python, STAND_IN)
    for case in integer_divisions:
        run = run_of(target, case)
        assert target.build(run.converted, run.source).output_dtypes == [run.case.subject.axes["dtype"]]
    with pytest.raises(Finding, match="division by zero"):
        target.build(run.converted, dataclasses.replace(run.source, samples=()))


@on_every_3
def test_a_plan_names_its_own_engines_each_time_it_is_loaded(target_in, run_of, monkeypatch, tmp_path, python):
    prelude = """
        import pathlib, paddle
        def create_predictor(config):
            program = runner.paddle3.pir_versions.load(config.prog_file())
            [op] = [op for op in program.global_block().ops if op.name() == "pd_op.tensorrt_engine"]
            path = op.str_attr("engine_serialized_data")
            pathlib.Path(config.prog_file()).with_name("opened").write_text(path, "utf8")
        paddle.inference.create_predictor = create_predictor
    """
    (tmp_path / '模型 "one"').mkdir()  # Paddle and Python escape this name differently in JSON
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / '模型 "one"'))
    target = target_in(python, STAND_IN + textwrap.dedent(prelude))
    run = run_of(target, "pool2d-fp16-ceil_dynamic")
    saved = target.build(run.converted, run.source).saved
    plan = files_of(saved)["engine0.trt"]
    for _ in range(2):
        loaded = target.load(saved)
        opened = Path((loaded.folder / "opened").read_text("utf8"))
        assert opened.parent == loaded.folder and opened.read_bytes() == plan
        saved = loaded.save()


def test_a_plan_of_the_other_major_version_is_unsupported(target_in, run_of):
    target = target_in(sys.executable)
    files = files_of(run_of(target, "roll-fp32-past_extent").converted)
    with pytest.raises(Unsupported, match=r"cannot load the engines of Paddle 2\.x"):
        target.load(packed({**files, "precision.txt": b"fp32", "shapes.pbtxt": b"", "trt_serialized_1": b"plan"}))


def test_an_input_keeps_the_dtype_that_the_program_declares(target_in, run_of):
    target = target_in(sys.executable)
    run = run_of(target, "roll-fp32-past_extent")
    files = files_of(run.converted)
    in_float64 = packed({**files, "model.json": pir.retyped(files["model.json"], "float64")})
    np.testing.assert_equal(target.evaluate(in_float64, run.feeds), target.evaluate(run.converted, run.feeds))
    model = paddle_trt._Model(target._python(), in_float64)
    with np.load(model.folder / model.write_samples(run.source)["samples"][0]) as sample:
        assert sample["arr_0"].dtype == np.float64


# Programs from a later Paddle 3.x

WIDENED = [
    "leaky_relu-fp32-static-shape3x7-usual-slope0.1",
    "softplus-fp32-static-shape3x7-usual-beta2.0-threshold20.0",
    "group_norm-fp32-static-nchw-groups2-usual-epsilon0.3-scale-shift",
    "pad3d-fp32-static-ncdhw-constant-pads1x2x0x1x2x0-valuem1.5",
    "nearest_interp-fp32-static-nchw-fractions-nocorners-align0",
    "pool2d-fp32-ceil_dynamic_max",
    "expand_as-fp32-static-middle",
]


@on_earlier_3
def test_an_earlier_3_gives_the_same_answers(run_of, python):
    target = PaddleTrt(paddle_python=Path(python))
    results = {case: perform(run_of(target, case), "convert") for case in [*WIDENED, *CASES]}
    assert {case: each.reason for case, each in results.items() if each.outcome != "passed"} == {}


@on_earlier_3
def test_an_earlier_3_never_takes_round_for_another_op(run_of, python):
    target = PaddleTrt(paddle_python=Path(python))
    result = perform(run_of(target, "round-fp32-static-shape2x3x4x5-usual"), "convert")
    if target.version().startswith("3.0."):
        assert result.outcome == "unsupported" and "rounds halves away from zero" in result.reason
    else:
        assert result.outcome == "passed"


@on_earlier_3
@pytest.mark.parametrize(
    ("case", "attribute", "value"),
    [(WIDENED[4], "scale", [0.7, 0.7]), (WIDENED[3], "pad_value", 1e300)],
)
def test_a_value_that_32_bits_would_change_is_unsupported(target_in, run_of, python, case, attribute, value):
    target = target_in(python)
    if target.version().startswith("3.3."):
        pytest.skip(f"not-run: Paddle {target.version()} has 64 bits for {attribute}")
    run = run_of(target, case)
    files = files_of(run.converted)
    program, _ = pir.edited(files["model.json"], {attribute: value}, {})
    with pytest.raises(Unsupported, match=f"its attribute {attribute} has 32 bits there"):
        target.evaluate(packed({**files, "model.json": program}), run.feeds)


@on_every_3
def test_an_op_or_attribute_of_a_later_paddle_is_unsupported(target_in, run_of, python):
    target = target_in(python)
    run = run_of(target, "roll-fp32-past_extent")
    files = files_of(run.converted)
    later = packed({**files, "model.json": re.sub(rb'"version":\d+', b'"version":99', files["model.json"])})
    np.testing.assert_equal(target.evaluate(later, run.feeds), target.evaluate(run.converted, run.feeds))

    attribute = {"N": "wrap", "AT": {"#": "0.a_bool", "D": False}}
    with pytest.raises(Unsupported, match="the op roll as it was saved: it would ignore the attribute wrap"):
        target.evaluate(edited(later, lambda ops: op_of(ops, "roll")["A"].append(attribute)), run.feeds)
    with pytest.raises(Unsupported, match="the op roll_v9 as it was saved: it has no such op"):
        target.evaluate(edited(later, lambda ops: op_of(ops, "roll").update({"#": "1.roll_v9"})), run.feeds)


@on_earlier_3
@pytest.mark.filterwarnings("ignore:no variable in your model")
def test_ops_inside_a_loop_are_rewritten_too(target_in, tmp_path, python):
    paddle = pytest.importorskip("paddle", reason="not-run: Paddle is not installed")
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(paddle.static.Program(), paddle.static.Program()):
        x = paddle.static.data("x", [2], "float32")
        _, y = paddle.static.nn.while_loop(
            lambda step, value: step < 2,
            lambda step, value: [step + 1, paddle.nn.functional.leaky_relu(value, 0.5)],
            [paddle.zeros([1], "int64"), x],
        )
        paddle.static.save_inference_model(str(tmp_path / "model"), [x], [y], paddle.static.Executor())
    model = packed({"model.json": (tmp_path / "model.json").read_bytes(), "model.pdiparams": b""})
    [[output]], _ = target_in(python).evaluate(model, [{"x": np.float32([-8, 3])}])
    assert output.tolist() == [-2, 3]


# Paddle 2.6

COLLECT_SHAPES = """
    def build(folder, inputs, precision, samples):
        return runner.collect_shapes(folder, inputs, samples)
    runner.build = build
"""


@needs_2_6
@pytest.mark.no_gpu
def test_2_6_reads_the_programs_and_gives_the_same_answers(project):
    run, seen = outcomes(project, PYTHON)
    lack = "no GPU: Paddle 2.6.2 in --paddle-python sees none"
    assert run.environment["paddle-trt"] == "2.6.2"
    assert seen == {
        ("convert", "passed", None),
        *((c, "not-run", lack) for c in ("build", "accuracy", "serialization")),
    }


@needs_2_6
@pytest.mark.parametrize(
    ("case", "reason"),
    [
        ("thresholded_relu-fp32-value", "it would ignore the attribute value of thresholded_relu"),
        ("instance_norm-fp32-static-nchw-wide-epsilon0.3-noscale-shift", "the .pdmodel lacks the weight shift"),
        ("shape-fp32-static-shape3x7", "output 0 is int32 in the .pdmodel"),
        ("round-fp32-static-shape2x3x4x5-usual", "rounds halves away from zero"),
    ],
)
def test_2_6_is_not_handed_a_program_that_means_something_else(run_of, case, reason):
    result = perform(run_of(PaddleTrt(paddle_python=Path(PYTHON)), case), "convert")
    assert result.outcome == "unsupported" and reason in result.reason


@needs_2_6
def test_2_6_names_the_library_that_it_cannot_open(target_in, monkeypatch):
    monkeypatch.delenv("LD_LIBRARY_PATH", raising=False)
    if ctypes.util.find_library("nvinfer"):
        pytest.skip("not-run: TensorRT is installed for the whole machine")
    target = target_in(PYTHON, "import paddle; paddle.device.cuda.device_count = lambda: 1")
    lack = target._python().ask("about")["lack"]
    assert "cannot open libnvinfer.so" in lack and "TensorRT 8.5 on LD_LIBRARY_PATH" in lack


@needs_2_6
def test_2_6_collects_shapes_of_integer_divisions_with_their_own_inputs(target_in, run_of, integer_divisions):
    target = target_in(PYTHON, COLLECT_SHAPES)

    def collect(converted, source):
        model = paddle_trt._Model(target._python(), converted)
        return model.ask("build", precision="fp32", **model.write_samples(source))

    for case in integer_divisions:
        run = run_of(target, case)
        assert collect(run.converted, run.source) == [run.case.subject.axes["dtype"]]
    with pytest.raises(Finding, match="division by zero"):
        collect(run.converted, dataclasses.replace(run.source, samples=()))


@needs_2_6
def test_2_6_takes_the_configuration_collects_shapes_and_shows_its_ops(target_in, run_of, monkeypatch, tmp_path):
    prelude = """
        def run(folder):
            config = runner.with_tensorrt(folder)
            ops = runner.ops_after("is_test_pass", runner.configure(folder), folder)
            return config.tensorrt_engine_enabled(), config.tensorrt_precision_mode().name, ops
        runner.run = run
    """
    (tmp_path / "an_ir_.dot").mkdir()  # Paddle looks for both of these words in the path of a dump
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "an_ir_.dot"))
    target = target_in(PYTHON, textwrap.dedent(COLLECT_SHAPES) + textwrap.dedent(prelude))
    run = run_of(target, "pool2d-fp16-ceil_dynamic")
    model = paddle_trt._Model(target._python(), run.converted)
    assert model.ask("build", precision="fp16", **model.write_samples(run.source)) == ["float32"]
    ranges = " ".join((model.folder / "shapes.pbtxt").read_text().split())
    for bound, shape in zip(("min", "opt", "max"), run.source.shapes["x"], strict=True):
        assert " ".join(f"{bound}_shape: {extent}" for extent in shape) in ranges

    (model.folder / "precision.txt").write_text("fp16")
    files = set(model.folder.iterdir())
    enabled, precision, ops = model.ask("run")
    assert (enabled, precision) == (True, "Half")
    assert count(ops) == {"engine_ops": 0, "fallbacks": ["pool2d"]}
    assert set(model.folder.iterdir()) == files


@needs_2_6
def test_2_6_is_not_blamed_for_an_invalid_program_that_it_cannot_read(target_in, run_of, monkeypatch):
    target = target_in(PYTHON)
    monkeypatch.setattr(PaddleTrt, "obstacles", lambda self, machine: (None, None))
    result = perform(run_of(target, "dcnv2-invalid-weight_range"), "convert")
    assert "no form that Paddle 2.6" in result.reason and result.outcome == "unsupported"
