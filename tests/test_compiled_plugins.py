"""Libraries of C++ plugins and of custom ops. The faults are in compiled/lerp.cu, for both interfaces."""

import contextlib
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from project import ROOT

from conformance.cases.case import Case
from conformance.errors import Finding
from conformance.plugin.contract import RULES, broken_by_crash
from conformance.precision import PRECISIONS
from conformance.results import files
from conformance.runtime import edition
from conformance.runtime.compiled import toolchain
from conformance.stages.case_run import source_of
from conformance.system import folders
from conformance.system.workers import Worker
from conformance.targets import onnx_cpu
from conformance.targets.base import Source
from conformance.targets.builtin import Builtin

LACK = toolchain.obstacle() or (None if shutil.which("nvcc") else "there is no nvcc")
pytestmark = pytest.mark.skipif(bool(LACK), reason=f"not-run: {LACK}")
PLUGINS = ("Lerp3", "Lerp2")
SHAPES = ((1, 5), (2, 5), (4, 5))


def compile_lerp(folder, *flags):
    library = folder / "lib lerp.so"
    source = Path(__file__).with_name("compiled") / "lerp.cu"
    options = ["-std=c++17", "-w", "-shared", "-Xcompiler=-fPIC", f"-I{toolchain.headers()}", *flags]
    subprocess.run(["nvcc", *options, source, "-o", folder / "out.so"], check=True)
    return (folder / "out.so").rename(library)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return compile_lerp(tmp_path_factory.mktemp("lerp"))


@pytest.fixture(scope="module")
def worker():
    with contextlib.closing(Worker(120, edition.worker_environment("0"))) as made:
        yield made


def case_of(library, plugin, fault, dtype="fp16"):
    precision, name = PRECISIONS[dtype], {"fp16": "float16", "fp32": "float"}[dtype]
    text = f"""
        <ir_version: 10, opset_import: ["": 22, "trt.plugins": 1]>
        g ({name}[n, 5] x, {name}[n, 5] y) => ({name}[n, 5] z) {{
          z = trt.plugins.{plugin} <share = 0.25, fault = "{fault}", plugin_version = "1", plugin_namespace = ""> (x, y)
        }}"""
    source = Source(b"", {}, dict.fromkeys("xy", precision.storage), dict.fromkeys("xy", SHAPES), precision, "plugin")
    return Builtin(plugin_libraries=(library,)), onnx.parser.parse_model(text).SerializeToString(), source


def rules_in(broken):
    return {rule for rule in RULES if any(line.startswith(f"broken rule {rule} ") for line in broken)}


def try_kit(worker, library, plugin, fault, bad_shapes=None):
    target, converted, source = case_of(library, plugin, fault)
    try:
        return worker.call(target.broken_rules, converted, source, bad_shapes or {})
    except Finding as finding:
        return broken_by_crash(worker.progress, finding)


@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_sound_plugin_keeps_the_rules(worker, library, plugin):
    assert try_kit(worker, library, plugin, "none") == []
    assert try_kit(worker, library, plugin, "none", {"y": (2, 4)}) == []


ON_CPU = {
    "cursor": "round-trip",
    "stored_dtype": "output-dtype",
    "second_load": "round-trip",
    "unregistered": "new-process",
    "clone": "clone",
    "free_output": "constrains-outputs",
    "only_fp32": "offers-dtype",
    "reads_past": "damaged-payload",
    "asserts": "damaged-payload",
    "constant_value": "return-types",
}


@pytest.mark.parametrize(
    ("plugin", "fault", "rule"),
    [
        *((plugin, *pair) for plugin in PLUGINS for pair in ON_CPU.items()),
        ("Lerp3", "attaches_itself", "clone"),
        ("Lerp3", "workspace", "return-types"),
        ("Lerp2", "short_size", "return-types"),
    ],
)
def test_a_fault_breaks_its_rule(worker, library, plugin, fault, rule):
    assert rule in rules_in(try_kit(worker, library, plugin, fault))


@pytest.mark.parametrize("plugin", PLUGINS)
def test_a_plugin_that_takes_any_shapes(worker, library, plugin):
    assert rules_in(try_kit(worker, library, plugin, "any_shapes", {"y": (2, 4)})) == {"refuses-shapes"}


def test_a_hang_is_put_down_to_its_rule(worker, library, monkeypatch):
    try_kit(worker, library, "Lerp2", "none")
    monkeypatch.setattr(worker, "time_limit", 2)
    [broken] = try_kit(worker, library, "Lerp2", "hangs")
    assert broken.startswith("broken rule return-types") and "no answer" in broken


@pytest.mark.gpu
@pytest.mark.parametrize("plugin", PLUGINS)
@pytest.mark.parametrize(
    ("fault", "rules"), [("none", set()), ("stream", {"capture", "stream"}), ("shape_state", {"shape-state"})]
)
def test_rules_on_the_gpu(worker, library, plugin, fault, rules):
    target, converted, source = case_of(library, plugin, fault)
    random = np.random.default_rng(0)
    runs = [{name: random.normal(size=shape).astype("float16") for name in "xy"} for shape in (*SHAPES, SHAPES[0])]
    broken = rules_in(worker.call(target.broken_rules_on_gpu, converted, source, runs))
    assert broken & rules or broken == rules


def run_in_host_memory(target, converted, source, x, y):
    """In a worker, build and load a hosted plan, and call its plugin on NumPy's own memory."""
    from conformance.runtime import host, shape_expressions
    from conformance.runtime.plan import Plan

    [step] = Plan.unpack(target.build(converted, source).saved).steps
    [shape] = shape_expressions.evaluate(step.shapes, [x.shape, y.shape])
    z, plugin = np.zeros(shape, "float32"), host.attach(host.from_payload(step.payload))
    sides = [host.describe("float32", x.shape)] * 2, [host.describe("float32", shape)]
    host.change_shapes(plugin, *sides)
    host.enqueue(plugin, step.tactic, *sides, [x.ctypes.data, y.ctypes.data], [z.ctypes.data], 0, 0)
    return z, step.workspace


@pytest.mark.parametrize("plugin", PLUGINS)
def test_the_host_passes_shapes_and_pointers(worker, library, plugin):
    _, converted, source = case_of(library, plugin, "on_host", "fp32")
    x, y = np.random.default_rng(0).normal(size=(2, 3, 5)).astype("float32")
    target = Builtin(hosted=True, plugin_libraries=(library,))
    z, workspace = worker.call(run_in_host_memory, target, converted, source, x, y)
    assert workspace == 20 and np.allclose(z, x + 0.25 * (y - x))


MAPPING = """
    from conformance.compiled import maps

    @maps("lerp", "{plugin}", dtypes=["fp32"], claims=lambda {axis}: {axis} == 8)
    def lerp(graph, node):
        share = float(node.inputs[2].constant.item())
        return node.inputs[:2], {{"{field}": share, "fault": "{fault}" if share < 0 else "none"}}
"""
CASES = "--case=lerp-fp??-static-share*", "-q", "--results=results.jsonl"


@pytest.fixture
def folder(tmp_path):
    def write(plugin="Lerp3", fault="none", field="share", axis="width"):
        path = tmp_path / "my plugin"
        shutil.copytree(ROOT / "docs/examples/lerp", path, ignore=shutil.ignore_patterns("convert.py", "plugin.py"))
        (path / "compiled.py").write_text(textwrap.dedent(MAPPING.format(**locals())))
        return f"--plugins={path}"

    return write


def conformance(folder, *arguments, **options):
    command = [sys.executable, "-m", "conformance", *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True, **options)
    print(done.stdout, done.stderr)
    return done.returncode, done.stdout + done.stderr


def outcomes(folder, check):
    results = files.read(folder / "results.jsonl").results.values()
    return {result.case: result for result in results if result.check == check}


def test_a_plugin_gets_no_case_that_may_lack_what_it_claims(tmp_path):
    """The `followed` cases call DCNv2 with no mask, whatever the axis says."""

    def listed(claims):
        mapping = f"m = maps('dcnv2', 'Theirs', claims={claims})(lambda graph, node: 0)"
        (tmp_path / "theirs").mkdir(exist_ok=True)
        (tmp_path / "theirs/compiled.py").write_text(f"from conformance.compiled import maps\n{mapping}")
        return conformance(tmp_path, "list", "--plugins=theirs", "-m", "dcnv2 and plugin")[1]

    assert "dcnv2-followed-" in listed("lambda dynamic: not dynamic")
    with_mask = listed("lambda mask: mask")
    assert "dcnv2-tiling-" in with_mask and "dcnv2-followed-" not in with_mask


def test_a_crash_costs_one_case(library, folder, tmp_path):
    status, _ = conformance(tmp_path, "run", folder("Lerp2", "asserts"), f"--plugin-library={library}", *CASES)
    found = outcomes(tmp_path, "contract")
    assert status == 1 and {case: result.outcome for case, result in found.items()} == {
        "lerp-fp32-static-share0.25-width8-plugin": "passed",
        "lerp-fp32-static-sharem1.5-width8-plugin": "failed",
    }
    failed = found["lerp-fp32-static-sharem1.5-width8-plugin"]
    assert "broken rule damaged-payload" in failed.reason and "--plugin-library=" in failed.replay
    assert {result.execution for result in outcomes(tmp_path, "build").values()} >= {"hosted"}


@pytest.mark.no_gpu
def test_a_plugin_that_aborts_for_want_of_a_gpu_is_not_run(library, folder, tmp_path):
    status, _ = conformance(tmp_path, "run", folder(fault="needs_cuda"), f"--plugin-library={library}", *CASES)
    assert status == 0 and {each.outcome for each in outcomes(tmp_path, "build").values()} == {"passed", "not-run"}


def test_without_a_compiler_it_still_builds_in_engine(library, folder, tmp_path, monkeypatch, workers):
    if not workers.machine.takes_plugins:
        pytest.skip("not-run: this TensorRT takes no plugins")
    monkeypatch.setenv("CXX", "no-such-compiler")
    status, output = conformance(tmp_path, "run", folder(), f"--plugin-library={library}", *CASES)
    assert status == 0 and "there is no C++ compiler" in output
    assert {(each.outcome, each.execution) for each in outcomes(tmp_path, "build").values()} == {
        ("passed", "in-engine")
    }
    assert {each.outcome for each in outcomes(tmp_path, "contract").values()} == {"not-run"}


def small_library(folder, source, *flags):
    (folder / "small.cpp").write_text(source)
    subprocess.run(["c++", "-shared", "-fPIC", "small.cpp", *flags, "-o", "small.so"], cwd=folder, check=True)
    return folder / "small.so"


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("name", "there is no plugin Lerp version 1. The libraries have: Lerp3 version 1, Lerp2 version 1"),
        ("axis", "lerp has no axis wide"),
        ("unmapped", "no op is mapped to a plugin of"),
        ("symbol", "undefined symbol: missing"),
        ("empty", "no plugins were found"),
        ("other", "built for another TensorRT. It needs libnvinfer.so.8"),
        ("abort", "the worker died (Aborted)"),
    ],
)
def test_a_mistake_ends_the_run_with_one_line(library, folder, tmp_path, mistake, message):
    mapped = [folder("Lerp" if mistake == "name" else "Lerp3", axis="wide" if mistake == "axis" else "width")]
    if mistake == "other":
        small_library(tmp_path, "", "-Wl,-soname,libnvinfer.so.8").rename(tmp_path / "old.so")
        library = small_library(tmp_path, "", "-Wl,--no-as-needed", "old.so")
    sources = {
        "symbol": 'extern "C" int missing; int* use = &missing;',
        "empty": "",
        "abort": "#include <cstdlib>\nint at_load = (std::abort(), 0);",
    }
    if mistake in sources:
        library = small_library(tmp_path, sources[mistake])
    selection = ["--case=dcnv2-fp16-groups2"] if mistake == "unmapped" else [*mapped, *CASES]
    status, output = conformance(tmp_path, "run", f"--plugin-library={library}", *selection)
    assert status == 2 and message in output and "Traceback" not in output


def test_a_misspelt_field_is_named(library, folder, tmp_path):
    status, output = conformance(
        tmp_path, "run", folder(field="shear"), f"--plugin-library={library}", *CASES, "-mbuild"
    )
    assert status == 1 and "Lerp3 has no field shear. It has: share, fault" in output


def test_doctor_says_what_is_missing(tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORRT_INCLUDE", str(tmp_path))
    monkeypatch.setenv("CXX", "no-such-compiler")
    _, output = conformance(tmp_path, "doctor")
    assert "install g++" in output and "holds no NvInferRuntime.h" in output


SAVE_MODEL = """
import sys, paddle
from paddle.utils.cpp_extension.extension_utils import load_op_meta_info_and_register_op
load_op_meta_info_and_register_op(sys.argv[1])
paddle.enable_static()
x = paddle.static.data("x", [-1, 6])
y = paddle._C_ops._run_custom_op("gate", paddle.nn.Linear(6, 6)(x), x, 1.5)[0].tanh()
executor = paddle.static.Executor()
executor.run(paddle.static.default_startup_program())
paddle.static.save_inference_model("model/model", [x], [y], executor)
"""
LOWERED = """
from conformance.convert.registry import converter

@converter("gate")
def gate(graph, node):
    return graph.term(node.inputs[0]) * (graph.term(node.inputs[1]) * ({factor} * node["slope"])).then("Sigmoid")
"""


@pytest.mark.skipif(not shutil.which("cmake"), reason="not-run: there is no cmake")
def test_the_documented_example(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    example = shutil.copytree(ROOT / "docs/cpp/gate", tmp_path / "gate")
    subprocess.run("cmake -S gate -B gate/build && cmake --build gate/build", shell=True, cwd=tmp_path, check=True)
    cases = "--case=gate-fp16-dyn_n-*", "--case=gate-invalid-*"
    assert conformance(tmp_path, "run", "--plugins=gate", *cases, "--results=results.jsonl")[0] == 0
    assert {each.outcome for check in ("build", "contract") for each in outcomes(tmp_path, check).values()} == {
        "passed"
    }

    ops = example / "build/libgate_op.so"
    subprocess.run([sys.executable, "-c", SAVE_MODEL, ops], cwd=tmp_path, check=True)
    shutil.copy(ops, tmp_path / "model")  # a library beside a model is never loaded
    status, output = conformance(tmp_path, "check", "model")
    assert status == 2 and "custom ops (gate)" in output and "--custom-ops" in output
    assert conformance(tmp_path, "check", "model", "--plugins=gate", "--results=results.jsonl")[0] == 0
    assert [(each.outcome, each.route) for each in outcomes(tmp_path, "build").values()] == [("passed", "plugin")]

    # With a converter in plain ONNX, the custom op's answer is compared on a CPU.
    (tmp_path / "plain").mkdir()
    for factor, expected in ((1, 0), (1.01, 1)):
        (tmp_path / "plain/convert.py").write_text(LOWERED.format(factor=factor))
        status, output = conformance(
            tmp_path, "check", "model", "--plugins=plain", "--custom-ops", ops, "--checks=convert"
        )
        assert status == expected and ("the first op at fault is gate" in output) == bool(expected)


PATTERN = """
from conformance.ops import Setup, op

@op("mix", axes={"share": [0.25, -1.5], "shape": [(2, 3, 4), (5, 6, 7)]}, dtypes=["fp32"], dynamic=["n"], pattern=True)
def mix(case: Setup):
    x, y = (case.input(name, case.dims(case.shape)) for name in "xy")
    return x + (y - x) * case.share
"""
ITS_MAPPING = """
from conformance.compiled import maps
from .op import mix

@maps(mix, "Lerp3")
def lerp(graph, node):
    [share] = [part.inputs[1].constant.item() for part in node.parts if part.kind == "scale"]
    flat = {value: (value.shape[0], value.shape[1] * value.shape[2]) for value in (*node.inputs, *node.outputs)}
    return node.inputs, {"share": share, "fault": "none"}, flat
"""


def test_a_pattern_is_mapped_to_a_plugin_that_takes_other_shapes(library, project):
    import paddle

    project.write("mix/op.py", PATTERN)
    project.write("mix/compiled.py", ITS_MAPPING)
    options = "--plugins=mix", f"--plugin-library={library}"
    outcome = project.pytest(*options, "--case=mix-fp32-dyn_n-share0.25-*", "-m", "build")
    assert outcome.status == 0 and {each.outcome for each in outcome.run.results.values()} == {"passed"}
    specs = [paddle.static.InputSpec([None, 2, 9], name=name) for name in "xy"]

    def function(x, y):
        return ((y.tanh() - x) * 0.7 + x).exp()

    paddle.jit.save(paddle.jit.to_static(function, specs, full_graph=True), str(project.path / "model/model"))
    outcome = project.conformance("check", "model", *options, "--checks=convert,build", "--results=results.jsonl")
    assert outcome.of("convert").outcome == "passed" and outcome.of("build").reason == "the plugin Lerp3 is in 1 place"


def test_an_operand_that_a_pattern_reads_twice_must_be_one_tensor(library, project):
    import paddle

    project.write("mix/op.py", PATTERN)
    project.write("mix/compiled.py", ITS_MAPPING)
    specs = [paddle.static.InputSpec([2, 2, 9], name=name) for name in "xyz"]

    def function(x, y, z):
        return z + (y - x) * 0.7

    paddle.jit.save(paddle.jit.to_static(function, specs, full_graph=True), str(project.path / "model/model"))
    outcome = project.conformance("check", "model", "--plugins=mix", f"--plugin-library={library}", "--checks=convert")
    assert outcome.status == 2 and "reads another tensor" in outcome.output


def converted_with_nvidias(source):
    return Builtin(folders.discover([ROOT / "docs/nvidia"])).convert(source)


@pytest.mark.parametrize(("dtype", "keep"), [("fp16-dyn_n", 14), ("fp32-static", 500)])
def test_a_mapping_turns_a_plugins_own_outputs_into_the_ops_results(worker, workers, records, dtype, keep):
    subject = records.subject(
        f"multiclass_nms3-{dtype}-boxes24-topm1-keep{keep}-backgroundm1-normalized-least0.25-eta1.0"
    )
    reference = workers.store.get(subject)
    source = source_of(Case(subject, "plugin"), reference.saved)
    model = onnx.load_from_string(worker.call(converted_with_nvidias, source))
    [plugin] = [node for node in model.graph.node if node.op_type == "EfficientNMS_TRT"]
    model.graph.node.remove(plugin)
    model.graph.input.extend(model.graph.value_info)
    del model.graph.value_info[:]
    for point in reference.points:
        rows, _, counts = wanted = [output.values for output in point.outputs]
        by_score = np.zeros((len(counts), keep, 6), "float32")
        for image, own in enumerate(np.split(rows.reshape(-1, 6), np.cumsum(counts)[:-1].astype(int))):
            by_score[image, : len(own)] = own[np.argsort(-own[:, 1])]
        given = counts[:, None].astype("int32"), by_score[..., 2:], by_score[..., 1], by_score[..., 0].astype("int32")
        feeds = point.feeds | dict(zip(plugin.output, given, strict=True))
        [outputs], _ = onnx_cpu.evaluate(model.SerializeToString(), [feeds])
        assert [each.ravel().tolist() for each in outputs] == [each.ravel().tolist() for each in wanted]
