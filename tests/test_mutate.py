import dataclasses
import json
import os
import shutil
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

from conformance.errors import Finding
from conformance.mutate import cuda_rules, equivalents, python_rules, sources
from conformance.mutate.cuda_source import CudaSource
from conformance.mutate.mutant import SourceFile
from conformance.system import folders, paths
from conformance.targets.builtin import Builtin

ROOT = Path(__file__).parent.parent

RECORD = """
    from conformance.ops import F, op, uniform

    @op("softsign", axes={}, dtypes=["fp32"], dynamic=[])
    def softsign(case):
        return F.softsign(case.input("x", (4, 5), uniform(LOW, 3)))
"""
CONVERTER = """
    from conformance.convert.registry import converter

    ONE = 1

    @converter("softsign")
    def softsign(graph, node):
        x = graph.term(node.inputs[0])
        if x.dtype == "int8":
            return x * 7
        return x / (x.then("Abs") + ONE)
"""
WITHOUT_ABS = "return x / (x + ONE)"


def source_file(text, kind="converter"):
    return SourceFile(Path("file"), "file", kind, textwrap.dedent(text), Path("folder/equivalents"))


def mutants_of(file):
    return cuda_rules.mutants(file) if file.kind == "kernel" else python_rules.mutants(file)


def changes(text):
    return {mutant.key.after for mutant in python_rules.mutants(source_file(text))}


def write_folder(path, converter=CONVERTER, low=0.5):
    """Write a plugin folder for softsign. With only positive inputs, its record cannot tell whether `Abs` is there."""
    path.mkdir(exist_ok=True)
    (path / "op.py").write_text(textwrap.dedent(RECORD).replace("LOW", str(low)))
    (path / "convert.py").write_text(textwrap.dedent(converter))
    return path


@pytest.fixture
def folder(tmp_path_factory):
    return write_folder(fresh(tmp_path_factory, "soft sign"))


def fresh(tmp_path_factory, name):
    """Return the same emptied place for each test, so that Paddle computes a folder's references only once."""
    path = tmp_path_factory.getbasetemp() / name
    shutil.rmtree(path, ignore_errors=True)
    return path


def only(folder, *afters):
    """Return the options that select the folder's mutants which give these lines."""
    files = sources.of_folder(folders.Folder(folder.resolve()))
    ids = {mutant.key.after: mutant.id for file in files for mutant in mutants_of(file)}
    return ["--plugins", folder, *(f"--mutant={ids[after]}" for after in afters)]


def fates(state=".conformance/mutation.jsonl"):
    return {entry["after"]: entry for entry in map(json.loads, Path(state).read_text().splitlines()[1:])}


def wait_for_first_fate(process, state):
    while process.poll() is None and not (state.exists() and state.read_bytes().count(b"\n") > 1):
        time.sleep(0.002)


def allow_ctrl_c():
    """A shell makes a background job ignore Ctrl-C, and its children inherit that."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.suffix != ".pyc"}


def test_python_rules_change_behaviour_and_leave_types_and_messages_alone():
    found = changes('''
        def pad(x: int | None, size=2) -> list[int | str]:
            """Return 1 + 1."""
            limit = size + 3
            if x in (None, "é") and size < 4:  # 5 + 5
                require(x, f"it has {size - 6} axes")
                raise ValueError(limit * 7)
            return x.then("Max", axis=size)
    ''')
    assert found == {
        "def pad(x: int | None, size=1) -> list[int | str]:",
        "def pad(x: int | None, size=3) -> list[int | str]:",
        'if not x in (None, "é") and size < 4:',
        'if x not in (None, "é") and size < 4:',
        'if x in (None, "é") or size < 4:',
        *(f'if x in (None, "é") and size {test}:' for test in ("<= 4", "> 4", "< 3", "< 5")),
        "pass",
        'return x.then("Min", axis=size)',
        'return x.then("Max", )',
    }


def test_a_key_outlives_edits_to_other_lines_and_tells_equal_lines_apart():
    def keys(text):
        return {mutant.key for mutant in python_rules.mutants(source_file(text))}

    before = keys("def f(x):\n    g(x + 1)\n    g(x + 1)\n")
    assert {key.occurrence for key in before if key.after == "g(x - 1)"} == {1, 2}
    assert before < keys("def other(x):\n    g(x + 1)\n\n\ndef f(x):\n    h(2)\n    g(x + 1)  # why\n    g(x + 1)\n")


def test_cuda_rules_tell_operators_from_pointers_templates_comments_and_conditions():
    text = """
        #if DTYPE == 1
        template <typename T>
        __global__ void __launch_bounds__(N) scale(const T* x, T* y) {  // y = 2 * x
          __syncthreads();
          *y = static_cast<T>(-x[0] * 0.5f);
        }
        #endif
    """
    mutants = cuda_rules.mutants(source_file(text, "kernel"))
    stores = ("x[0] * 0.5f", "-x[1] * 0.5f", "-x[0] + 0.5f", "-x[0] * 1.5f")
    assert {mutant.key.after for mutant in mutants} == {";", *(f"*y = static_cast<T>({each});" for each in stores)}
    assert {mutant.key.function for mutant in mutants} == {"scale"}
    assert {CudaSource(mutant.file.text).region_at(mutant.edit.start) for mutant in mutants} == {1}


def test_each_of_our_equivalents_is_a_mutant():
    listed = {key for _, key in equivalents.load([paths.FIXTURES / sources.EQUIVALENTS])}
    files = [file for file in sources.builtin() if file.name in {key.file for key in listed}]
    keys = {mutant.key for file in files for mutant in mutants_of(file)}
    assert listed and not listed - keys


def test_survivors_show_what_a_record_does_not_test(cli, folder):
    files = contents(folder)
    status, output = cli("mutate", "--plugins", folder)
    assert status == 1 and contents(folder) == files
    assert f"SURVIVED {folder}/convert.py:11 in softsign [" in output
    assert f'  - return x / (x.then("Abs") + ONE)\n  + {WITHOUT_ABS}\n' in output
    found = fates()
    assert (found["ONE = 2"]["outcome"], found["ONE = 2"]["symptom"]) == ("killed", "mismatch")
    assert (found["return x * 8"]["outcome"], found["return x * 8"]["reason"]) == ("survived", "no case executes it")
    killed = sum(each["outcome"] == "killed" for each in found.values())
    assert f"({killed} of {len(found)})" in output

    again = ["mutate", "--plugins", folder, "--resume"]
    assert cli(*again, "--min-score", 100 * killed // len(found))[0] == 0
    assert cli(*again, "--min-score", 100 * killed // len(found) + 1)[0] == 1

    (folder / sources.EQUIVALENTS).write_text(
        textwrap.dedent("""
            format: 1
            equivalents:
              - {file: convert.py, function: softsign, from: return x * 7, to: [return x * 8], reason: never int8}
              - {file: convert.py, from: ONE = 1, to: ONE = 2, reason: a wrong claim}
              - {file: convert.py, from: TWO = 2, to: TWO = 3, reason: the line is gone}
        """)
    )
    output = cli(*again)[1]
    assert "+ return x * 8" not in output and "+ return x * 6" in output
    assert f"({killed} of {len(found) - 1}); with the equivalents counted as survivors" in output
    assert f"yaml:5: the mutant {found['ONE = 2']['id']} is not equivalent" in output
    assert "yaml:6: the entry is stale" in output

    write_folder(folder, low=-3)
    status, output = cli("mutate", *only(folder, WITHOUT_ABS))
    assert status == 0 and "score: 100.0% (1 of 1)" in output


def test_a_check_that_fails_without_any_mutation_kills_nothing(cli, folder):
    write_folder(folder, CONVERTER.replace("ONE = 1", "ONE = 5"))
    status, output = cli("mutate", *only(folder, "ONE = 6"))
    assert status == 1 and fates()["ONE = 6"]["outcome"] == "survived"
    assert "fail without any mutation" in output


def test_a_hang_or_a_crash_is_a_kill_and_a_failed_import_is_left_out(cli, folder):
    converter = CONVERTER.replace("    ONE = 1", "    import os\n    ONE = [1][0]").replace(
        "        x = graph",
        "        while len([]):\n            pass\n        if len(()):\n            os.abort()\n        x = graph",
    )
    write_folder(folder, converter)
    afters = "while not len([]):", "if not len(()):", "ONE = [1][1]", WITHOUT_ABS
    output = cli("mutate", *only(folder, *afters), "--time-limit=2")[1]
    found = fates()
    assert [(found[after]["outcome"], found[after]["symptom"]) for after in afters] == [
        ("killed", "hang"),
        ("killed", "abort"),
        ("invalid", None),
        ("survived", None),
    ]
    assert "(2 of 3)" in output


def test_a_stopped_run_gives_a_lower_bound_and_never_passes(tmp_path, folder):
    write_folder(
        folder, CONVERTER.replace("        x = graph", "        while len([]):\n            pass\n        x = graph")
    )
    options = [*only(folder, "while not len([]):", "ONE = 2"), "--min-score=0", f"--state={tmp_path / 'state'}"]
    command = [sys.executable, "-m", "conformance", "mutate", *options, "-j2", "--time-limit=600"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, preexec_fn=allow_ctrl_c) as process:
        wait_for_first_fate(process, tmp_path / "state")
        process.send_signal(signal.SIGINT)
        output = process.communicate(timeout=30)[0]
    assert process.returncode == 1 and "score: at least 50.0% (1 of 2)" in output
    assert output.startswith("UNDECIDED") and "+ while not len([]):" in output


def test_a_killed_run_resumes_and_only_with_the_same_code_cases_and_seed(cli, folder, tmp_path):
    files = contents(folder)
    state = tmp_path / "state.jsonl"
    arguments = ["mutate", "--plugins", str(folder), "--state", str(state), "--seed=3", "--count=9"]
    with subprocess.Popen([sys.executable, "-m", "conformance", *arguments], cwd=ROOT) as process:
        wait_for_first_fate(process, state)
        process.send_signal(signal.SIGKILL)
    assert contents(folder) == files
    header, first, *_ = state.read_text().splitlines()
    marked = json.dumps({**json.loads(first), "reason": "from the first run"})
    state.write_text(f'{header}\n{marked}\n{{"id": "cut o')

    assert "of 9)" in cli(*arguments, "--resume")[1]
    reasons = [each["reason"] for each in fates(state).values()]
    assert len(reasons) == 9 == state.read_text().count("\n") - 1 and reasons[0] == "from the first run"

    refusal = f"conformance: {state} cannot be resumed: "
    assert cli(*arguments, "--resume", "--seed=4")[1].endswith(f"{refusal}it has another seed\n")
    assert cli(*arguments, "--resume", "--op=softsign", "--op=relu")[1].endswith(f"{refusal}it has other cases\n")
    write_folder(folder, CONVERTER.replace("7", "9"))
    status, output = cli(*arguments, "--resume")
    assert status == 2 and output.endswith(f"{refusal}the code has changed\n")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--plugins=nowhere"], "the plugin folder nowhere does not exist"),
        (["--file=convert/ops/nothing.py"], "names no converter, plugin or kernel"),
        (["--file=fold.py", "--op=rol"], "did you mean roll?"),
        (["--file=fold.py", "--mutant=123"], "there is no mutant 123"),
        (["--file=fold.py", "--kind=kernel"], "nothing to mutate"),
        (["--file=fold.py", "--op=roll", "--state=notes.txt"], "is not a state file"),
        (["--count=0"], "--count must be more than 0"),
        (["--min-score=101"], "from 0 to 100"),
    ],
)
def test_bad_input_gets_one_line(cli, arguments, message):
    Path("notes.txt").write_text("mine")
    status, output = cli("mutate", *arguments)
    assert status == 2 and message in output and output.count("\n") == 1
    assert Path("notes.txt").read_text() == "mine"


def test_without_cosmic_ray_one_line_says_what_to_install(cli, monkeypatch):
    python_rules._operators.cache_clear()
    monkeypatch.setitem(sys.modules, "cosmic_ray.plugins", None)
    status, output = cli("mutate", "--op=roll")
    assert status == 2 and "install the extra `mutate`" in output and output.count("\n") == 1


KERNEL = """
    #include "step.cuh"
    extern "C" __global__ void lerp_float32(const float* x, const float* y, float* out, float share, int count) {
      const int i = blockIdx.x * blockDim.x + threadIdx.x;
      int unused = 40;
      if (i < count) out[i] = step(x[i], y[i], share);
    }
    extern "C" __global__ void never_launched(float* out) { *out = 30; }
"""
HEADER = """
    __device__ inline float step(float x, float y, float share) {
      static_assert(sizeof(x) == 4);
    #if __CUDA_ARCH__ < 800
      x = x * 20;
    #elif defined(NEVER)
      x = x * 10;
    #endif
      return x + share * (y - x);
    }
"""
WRONG = "return x - share * (y - x);"
FAULTING = "return x + share + (y - x);"
ENDLESS = "return x + share * (y + x);"


@pytest.fixture
def lerp(tmp_path_factory):
    folder = shutil.copytree(ROOT / "docs/examples/lerp", fresh(tmp_path_factory, "lerp"))
    record = (folder / "op.py").read_text()
    for value in (', "fp16"', ", -1.5", ", 131", '"n"'):  # one valid case is enough
        record = record.replace(value, "", 1)
    variants = "ConstantOperands, NhwcRegion, ReusedValues"
    record = f"from conformance.ops import {variants}\n" + record.replace("routes=", f"without=[{variants}], routes=")
    (folder / "op.py").write_text(record)
    (folder / "lerp.lock").unlink()
    (folder / "lerp.cu").write_text(textwrap.dedent(KERNEL))
    (folder / "step.cuh").write_text(textwrap.dedent(HEADER))
    return folder


@pytest.mark.no_gpu
def test_without_a_gpu_a_plugin_is_scored_and_its_kernels_are_not_run(cli, lerp):
    outcomes = {
        "if shapes[0] == shapes[1]:": "killed",
        "return [shapes[1]]": "survived",
        "count = math.prod(inputs[1].shape)": "not-run",
        WRONG: "not-run",
        "x = x * 11;": "not-run",
        "static_assert(sizeof(x) == 5);": "invalid",
    }
    output = cli("mutate", *only(lerp, *outcomes))[1]
    assert {after: each["outcome"] for after, each in fates().items()} == outcomes
    assert "not-run (2): no GPU" in output


def test_a_bundle_need_not_hold_the_cases_of_every_op(cli):
    assert cli("bundle", "--case=roll-fp32-past_extent", "-o", "roll.zip")[0] == 0
    output = cli("mutate", "--file=movement.py", "--count=1", "--bundle=roll.zip", "-j1")[1]
    assert "and 1 cases" in output and len(fates()) >= 1


class OnPretendGpu(Builtin):
    """Compiles a plugin's kernels and answers from ONNX Runtime. It misbehaves for three of the mutants."""

    def obstacles(self, machine):
        return None, None

    def build(self, converted, source):
        with Path(os.environ["BUILDS"]).open("a") as log:
            log.write("built\n")
        return dataclasses.replace(super().build(converted, source), saved=(converted, source))

    def load_with(self, saved, kernels):
        return PretendEngine(self, *saved)

    def compiled(self, loaded):
        return {}

    def broken_rules_on_gpu(self, converted, source, runs):
        return []


class PretendEngine:
    device_bytes = 0

    def __init__(self, target, converted, source):
        self.kernel_dtypes = set(target.compile_kernels(converted, source))
        self._evaluate = lambda feeds: target.evaluate(converted, [feeds])[0][0]

    def run(self, feeds):
        from conformance.plugin import kernels

        code = "".join(kernels._SUBSTITUTES.values())
        if FAULTING in code:
            raise Finding("cuda-error", "cuCtxSynchronize failed with CUDA_ERROR_ILLEGAL_ADDRESS")
        if ENDLESS in code:
            time.sleep(600)
        return [-output if WRONG in code else output for output in self._evaluate(feeds)]


@pytest.mark.no_gpu
def test_kernel_mutants_share_one_plan_and_a_fault_or_a_hang_costs_only_its_mutant(cli, lerp, monkeypatch, tmp_path):
    from conformance import targets
    from conformance.runtime import machine

    pretend = machine.Machine("tensorrt-rtx", "1.7", True, "A100", capability=(8, 0))
    monkeypatch.setattr(machine, "probe", lambda worker: pretend)
    monkeypatch.setattr(targets, "find", lambda name: OnPretendGpu)
    monkeypatch.setenv("BUILDS", str(tmp_path / "builds"))
    expected = {
        WRONG: ("killed", "mismatch"),
        FAULTING: ("killed", "CUDA_ERROR_ILLEGAL_ADDRESS"),
        ENDLESS: ("killed", "hang"),
        "if (i <= count) out[i] = step(x[i], y[i], share);": ("survived", "no check fails"),
        "int unused = 41;": ("survived", "the machine code stays the same"),
        'extern "C" __global__ void never_launched(float* out) { *out = 31; }': ("survived", "no case executes it"),
        "x = x * 11;": ("survived", "no case executes it"),
        "x = x * 21;": ("other-gpu", "sm_75"),
    }
    output = cli("mutate", *only(lerp, *expected), "--time-limit=4", "-j2")[1]
    found = fates()
    for after, (outcome, detail) in expected.items():
        assert found[after]["outcome"] == outcome and detail in f"{found[after]['symptom']} {found[after]['reason']}"
    assert "kernel: 3 killed, 4 survived, 1 not-run" in output
    # The second build is for the run without the mutant, which must pass before a hang counts.
    assert (tmp_path / "builds").read_text() == "built\n" * 2
