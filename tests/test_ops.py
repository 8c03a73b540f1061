"""The records, the converters, and what the docs say of them."""

import importlib.util
import json
import re

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from project import ROOT

from conformance.cases.case import Case
from conformance.checks.registry import perform
from conformance.cli import main
from conformance.convert import misdeclared, whole
from conformance.errors import Unsupported
from conformance.precision import PRECISIONS
from conformance.program import pir
from conformance.program.model import Node, Program, Value
from conformance.reference.store import PaddleStore
from conformance.stages.case_run import CaseRun
from conformance.system import folders
from conformance.targets.builtin import Builtin


def test_one_case_of_every_op_converts_and_builds_and_holds_that_op(workers, records):
    for name, record in records.ops.items():
        if not record.deep:
            config = next(iter(records.subjects(name).values()))
            case_run = CaseRun(workers, Builtin(folders.discover()), Case(config, "lowered" if record.routes else None))
            for check in ("convert", "build"):
                assert (result := perform(case_run, check)).outcome == "passed", f"{result.case}: {result.reason}"
            kinds = {pir.kind_of(op).rstrip("_") for op in pir.ops_of(json.loads(case_run.reference.program))}
            assert (record.saved_as or name.replace("getitem", "slice")) in kinds


def test_one_refusal_names_every_op_and_its_reason():
    x, a, b, c, d = (Value(name, "int32", (2,)) for name in "xabcd")
    nodes = [Node("uniform", [x], [a]), Node("lgamma", [a], [b]), Node("lgamma", [b], [c])]
    with pytest.raises(Unsupported) as refusal:
        whole.to_onnx(Program([x], [*nodes, Node("nll_loss", [c, x], [d])], [d]), PRECISIONS["fp32"])
    assert str(refusal.value) == (
        "uniform: it draws random numbers, and no engine can draw Paddle's. Make them an input; "
        "lgamma: there is no converter (2 ops); "
        "nll_loss: it is for training. Call eval() on the model, and save it without its loss"
    )


def test_stack_counts_a_negative_axis_from_the_real_rank_where_paddle_declared_another():
    x, y = Value("x", "float32", (2, 3, 4)), Value("y", "float32", (2, 3, 2))
    model = whole.to_onnx(Program([x], [Node("stack", [[x, x]], [y], {"axis": -1})], [y]), PRECISIONS["fp32"])
    data = np.arange(24, dtype="float32").reshape(x.shape)
    [result] = ReferenceEvaluator(model).run(None, {"x": data})
    np.testing.assert_array_equal(result, np.stack([data, data], -1), strict=True)


def test_a_lowered_dcnv2_needs_the_shape_of_its_filter():
    x, offset, weight, y = (Value(name, "float32", (-1,) * 4) for name in ("x", "offset", "weight", "y"))
    program = Program([x, offset, weight], [Node("deformable_conv", [x, offset, weight, None], [y])], [y])
    with pytest.raises(Unsupported, match="its filter must have a static shape"):
        whole.to_onnx(program, PRECISIONS["fp32"])


def test_a_wrong_extent_is_forgotten_in_later_ops_and_in_blocks_but_not_in_a_shape():
    x = Value("x", "float32", (-1, -1))
    sums, later, state, inner, last, shape = (Value(name, "float32", (1,)) for name in "abcdef")
    body = Program([state], [Node("exp", [state], [inner])], [inner])
    nodes = [Node("cumsum", [x], [sums], {"flatten": True}), Node("exp", [sums], [later])]
    nodes += [Node("while", [later], [last], blocks=[body]), Node("shape", [last], [shape])]
    misdeclared.forget_wrong_extents(Program([x], nodes, [shape]), set())
    assert [value.shape for value in (sums, later, state, inner, last, shape)] == [*[(-1,)] * 5, (1,)]


def trace_resnet50():
    from conformance.cases import catalog
    from conformance.reference.in_paddle import tracing

    config = catalog.load(folders.discover()).subject("resnet50-fp16-nhwc")
    return tracing.save(config, [tracing.declarations(config, "opt")[1]])


def test_resnet50_in_nhwc_has_two_transposes_and_dozens_without_add(workers, monkeypatch):
    from conformance.convert import layout
    from conformance.program import model as program

    if not isinstance(workers.store, PaddleStore):
        pytest.skip("not-run: it needs Paddle")
    text = workers.store._worker.call(trace_resnet50)
    weights = {name: np.ones(shape, np.float16) for name, (_, shape) in pir.parameters(text).items()}

    def transposes():
        model: onnx.ModelProto = whole.to_onnx(program.read(text, weights), PRECISIONS["fp16"])
        return sum(node.op_type == "Transpose" for node in model.graph.node)

    assert transposes() == 2
    monkeypatch.setattr(layout, "BROADCASTING", layout.BROADCASTING - {"add"})
    assert transposes() > 30


def test_the_table_of_ops_is_the_generated_one(capsys):
    assert main(["ops"]) == 0
    assert (ROOT / "docs/ops.md").read_text().endswith(capsys.readouterr().out), "append `conformance ops` to its intro"


@pytest.mark.skipif(not importlib.util.find_spec("paddle2onnx"), reason="not-run: Paddle2ONNX is not installed")
def test_each_op_of_paddle2onnx_has_a_record_or_a_reason_in_the_docs(workers, records):
    listed = set(workers.builder("0").call(ops_of_paddle2onnx))
    recorded = {*records.ops, *(record.saved_as for record in records.ops.values())}
    table = (ROOT / "docs/ops.md").read_text().partition("## Ops with no record")[2].partition("## Records")[0]
    explained = set(re.findall(r"`(\w+)`", table))
    assert listed - recorded - explained == set() and not recorded & explained


def ops_of_paddle2onnx():
    import paddle2onnx

    return paddle2onnx.paddle2onnx_cpp2py_export.get_all_supported_operators_pir()


def test_the_documented_way_to_add_an_op(checkout):
    record, converter = re.findall(r"```python\n(.*?)```", (ROOT / "docs/extending.md").read_text(), re.DOTALL)[:2]
    assert len([line for line in (record + converter).splitlines() if line]) < 10
    (checkout.path / "conformance/ops/mine.py").write_text(record)
    (checkout.path / "conformance/convert/ops/mine.py").write_text(converter)
    outcome = checkout.pytest("-m", "logit and convert")
    assert outcome.status == 0 and outcome.run.counts()["passed"] >= 15
    checkout.edit("conformance/convert/ops/mine.py", "1 - x", "1.01 - x")  # and no cache hides an edit
    assert checkout.pytest("-m", "logit and convert", "-x").status == 1


def test_a_second_run_imports_no_paddle_until_the_record_changes(checkout):
    case = "--case=sum-int32-past_int32", "-m", "convert"
    assert checkout.pytest(*case).status == 0
    (checkout.path / "paddle.py").write_text("raise SystemExit('Paddle was imported')")
    assert checkout.pytest(*case).of("convert").outcome == "passed"
    checkout.edit("conformance/ops/families.py", "2**29), 2**29", "2**28), 2**28")  # a helper in another module
    assert "Paddle was imported" in checkout.pytest(*case).of("convert").reason


def test_a_users_record_replaces_one_of_the_same_name(tmp_path):
    from conformance.cases import catalog

    (tmp_path / "op.py").write_text(
        "from conformance.ops import op\nmine = op('gelu', dtypes=['fp16'])(lambda case: 0)"
    )
    assert catalog.load(folders.discover([tmp_path])).ops["gelu"].axes["dtype"] == ["fp16"]


def test_a_branch_on_an_input_computes_both_sides_if_shapes_are_dynamic(workers, records):
    """TensorRT-RTX 1.6 gives wrong rows after an `If` there. Only a branch on a shape needs one."""

    def has_if(name):
        subject = next(each for case, each in records.subjects("cond").items() if case.startswith(name))
        converted = CaseRun(workers, Builtin(), Case(subject)).converted
        return "If" in {node.op_type for node in onnx.load_from_string(converted).graph.node}

    assert [has_if(f"cond-{name}") for name in ("fp32-dyn_n", "fp32-static", "guarded")] == [False, True, True]
