"""Each variant shows a kind of fault that a record's own cases miss, and every record gets the usual ones."""

import dataclasses
import itertools

import numpy as np
import pytest

from conformance.cases import catalog, covering, triples
from conformance.cases.case import Case
from conformance.checks.registry import perform
from conformance.convert import assumptions, fold, layout, registry, whole
from conformance.convert.graph import Graph, known
from conformance.convert.ops import movement
from conformance.errors import BadInput
from conformance.ops import PAST_FP32, PAST_UINT16, TensorAttributes, Variant, op
from conformance.oracle.expected import Expected
from conformance.plugin.kernels import Device
from conformance.precision import PRECISIONS
from conformance.reference.store import PaddleStore
from conformance.run.select.matrix import may_select
from conformance.stages.case_run import CaseRun
from conformance.system import folders
from conformance.targets.builtin import Builtin
from plugins.dcnv2 import tiling
from plugins.dcnv2.problem import Problem, Settings


class InProcess:
    """Stands in for the builder's worker, so that a patched converter takes effect."""

    def call(self, function, *arguments):
        return function(*arguments)


def convert(workers, config):
    run = CaseRun(workers, Builtin(folders.discover()), Case(config))
    run.builder = InProcess()
    return perform(run, "convert")


def replace_converter(monkeypatch, kind, function):
    registry.converters()
    monkeypatch.setitem(registry._CONVERTERS, (kind, "lowered"), function)


def computed_repeats_are_reversed(monkeypatch):
    def tile(graph, node):
        if known(node.inputs[1]):
            return movement.tile(graph, node)
        return graph.op("Tile", node.inputs[0], graph.ints(node.inputs[1]).then("Gather", [1, 0]))

    replace_converter(monkeypatch, "tile", tile)


def a_constant_moves_to_the_right(monkeypatch):
    def subtract(graph, node):
        return graph.op("Sub", *sorted(node.inputs, key=lambda value: value.constant is not None))

    replace_converter(monkeypatch, "subtract", subtract)


def the_folder_reshapes_for_a_transpose(monkeypatch):
    monkeypatch.setitem(fold._EVALUATORS, "transpose", fold._EVALUATORS["reshape"])


def a_repeated_output_is_dropped(monkeypatch):
    model = Graph.model
    monkeypatch.setattr(Graph, "model", lambda self, inputs, outputs, _: model(self, inputs, [*dict.fromkeys(outputs)]))


def flip_counts_as_pointwise(monkeypatch):
    monkeypatch.setattr(layout, "POINTWISE", layout.POINTWISE | {"flip"})


def erf_ends_a_region(monkeypatch):
    monkeypatch.setattr(layout, "POINTWISE", layout.POINTWISE - {"erf"})


def slices_end_at_16_bits(monkeypatch):
    monkeypatch.setattr(movement, "END", 2**16 - 1)


def squeeze_trusts_the_saved_rank(monkeypatch):
    monkeypatch.setattr(assumptions, "check", lambda *arguments: None)
    monkeypatch.setattr(Graph, "can_measure", False)


def declared_extents_are_trusted(monkeypatch):
    monkeypatch.setattr(whole, "forget_wrong_extents", lambda *arguments: None)


@pytest.mark.parametrize(
    ("inject", "case", "symptom"),
    [
        (computed_repeats_are_reversed, "tile-tensor_attributes-fp32-dyn_nd", "shape"),
        (a_constant_moves_to_the_right, "subtract-constants-fp32-static", "mismatch"),
        (the_folder_reshapes_for_a_transpose, "transpose-constants-fp32-static", "mismatch"),
        (a_repeated_output_is_dropped, "relu-reused-fp16-static", "shape"),
        (flip_counts_as_pointwise, "flip-nhwc_region-fp32-static", "mismatch"),
        (erf_ends_a_region, "erf-nhwc_region-fp32-static-shape2x3x4x5", "transposes"),
        (slices_end_at_16_bits, "flip-long-fp16-static-shape70001-axis0", "error"),
        (squeeze_trusts_the_saved_rank, "squeeze-excluded-fp32-dyn_n-noaxis", "shape"),
        (declared_extents_are_trusted, "unique-unknown_extents-fp32-dyn_n", "error"),
    ],
)
def test_a_variant_shows_a_fault_that_the_plain_case_misses(workers, records, monkeypatch, inject, case, symptom):
    config = records.subject(case)
    plain = next(iter(records.subjects(config.op.name).values()))
    assert config.in_tier("pr") and convert(workers, config).outcome == "passed"
    inject(monkeypatch)
    assert convert(workers, plain).outcome == "passed"
    result = convert(workers, config)
    assert (result.outcome, result.symptom) == ("failed", symptom)


def test_a_squeeze_whose_rank_would_change_is_refused_and_one_that_is_always_1_is_not(workers, records):
    refused = convert(workers, records.subject("squeeze-excluded-fp32-dyn_n-axis0x1"))
    assert "depends on whether a dynamic extent is 1, and axis 0 can be 2" in refused.reason
    converted = convert(workers, records.subject("squeeze-dynamic_one-fp32-dyn_nd"))
    assert (converted.outcome, converted.reason) == ("passed", None)


def test_a_users_record_gets_the_usual_variants(project):
    record = """
        from conformance.ops import op, paddle, undefined

        @op(
            "mine",
            axes={"axis": [0, 1, 3]},
            dtypes=["fp32"],
            dynamic=["n"],
            require=[lambda axis: axis < 1, undefined(lambda axis, dynamic: axis != 1 or not dynamic)],
        )
        def mine(case):
            return paddle.flip(case.input("x", case.dims((2, 3, 4))) + case.weight("bias", (3, 1)), case.axis)
        """
    project.write("mine/op.py", record)
    outcome = project.pytest("--plugins=mine", "-m", "mine and convert")
    outcomes = {each.case: each.outcome for each in outcome.run.results.values() if "mine-fp32" not in each.case}
    assert outcome.status == 0
    assert outcomes == {
        "mine-constants-fp32-static": "passed",
        "mine-reused-fp32-static": "passed",
        "mine-shared_constants-fp32-static": "passed",
        "mine-foldable-fp32-static": "passed",
        "mine-edges-fp32-static": "passed",
        "mine-in_blocks-fp32-dyn_n": "passed",
        "mine-padded-fp32-dyn_n": "passed",
        "mine-unknown_extents-fp32-dyn_n": "passed",
        "mine-nhwc_region-fp32-static": "passed",  # its bias does not fit equal extents, so it keeps its own
        "mine-excluded-fp32-static-axis1": "passed",
        "mine-excluded-fp32-static-axis3": "not-run",
    }


def test_a_record_that_paddle_cannot_run_with_unknown_extents_is_told_what_to_do(project):
    record = """
        from conformance.ops import op, paddle


        @op("mine", dtypes=["fp32"], dynamic=["n"])
        def mine(case):
            return paddle.unstack(case.input("x", case.dims((2, 3, 4))), 1)
        """
    project.write("mine/op.py", record)
    [result] = project.pytest("--plugins=mine", "-m", "mine and unknown_extents").run.results.values()
    assert result.outcome == "not-run" and "list `UnknownExtents` in `without`" in result.reason


def test_a_plugins_record_also_gets_tails_and_a_long_batch(pytestconfig):
    configs = catalog.load(folders.discover([pytestconfig.rootpath / "docs/examples/lerp"])).subjects("lerp")
    assert len(configs["lerp-tails-fp32-dyn_n"].points) == 9
    assert configs["lerp-long_batch-fp32-static"].in_tier("pr")


def attributes_that_may_be_tensors():
    """In the reference worker, return those of each record's own op, by the record's name."""
    from conformance.cases.variants.tensor_attributes import constant_attributes
    from conformance.reference.in_paddle import tracing

    records = catalog.load(folders.discover())
    found = {}
    for name, record in records.ops.items():
        if not record.deep:
            with tracing.static() as (program, _):
                config = next(iter(records.subjects(name).values()))
                config.call("opt", lambda declared: tracing._placeholder(declared, declared.shape))
                own_ops = [each for each in program.global_block().ops if each.name().rstrip("_") == f"pd_op.{name}"]
                found[name] = {operand for each in own_ops for operand, _ in constant_attributes(each)}
    return found


def test_every_attribute_that_may_be_a_tensor_runs_as_one(workers, records):
    if not isinstance(workers.store, PaddleStore):
        pytest.skip("not-run: it needs Paddle")
    found = workers.store._worker.call(attributes_that_may_be_tensors)
    del found["assign_value"], found["rnn"]  # their operands are tensors that they overwrite
    assert found["slice"] == {"starts", "ends"}
    for name, operands in found.items():
        variants = [each for each in records.ops[name].variants if isinstance(each, TensorAttributes)]
        assert operands <= {operand for variant in variants for operand in variant.operands}, name


@pytest.mark.parametrize("name", ["pool2d", "conv3d_transpose", "group_norm"])
def test_pr_has_every_triple_of_attributes_where_nothing_hides_it(records, name):
    record = records.ops[name]
    varied = triples.attributes(record)

    def triples_in(rows):
        shown = [dict(zip(record.axes, row, strict=True)) for row in rows if triples.shows_faults(record, row)]
        return {each for row in shown for each in itertools.combinations([(axis, row[axis]) for axis in varied], 3)}

    choices = [list(labels)[: None if axis in varied else 1] for axis, labels in record.labels.items()]
    possible = triples_in(itertools.product(*choices))
    rows = covering.rows(record, records.locks[name])
    assert possible <= triples_in(row for row, tier in rows.items() if tier != "nightly")
    assert not possible <= triples_in(row for row, tier in rows.items() if tier == "smoke")


@pytest.mark.parametrize(("length", "limit"), [(PAST_UINT16, 2**16), (PAST_FP32, 2**24)])
def test_a_bundles_sample_of_a_long_axis_reaches_past_the_limit(length, limit):
    sample = Expected((length,), "bool", np.zeros(length, bool)).sample(8192)
    assert (sample.indices > limit).sum() > 400


def test_a_second_fill_leaves_the_masks_of_a_padded_case_alone(project):
    cases = "--case=p_norm-padded-fp32-dyn_nd-p0.0", "--case=logical_or-padded-int32-dyn_nd"
    assert "Passed: 2 passed" in project.pytest(*cases, "-m", "convert", "--seed=84036").output  # both need it then


def test_on_hopper_pr_reaches_every_tiling_of_the_shortlist(records):
    chosen = set()
    for config in records.subjects("dcnv2").values():
        if config.in_tier("pr") and not (config.variant and config.variant.call):
            values = config.axes
            geometry = [values[axis] for axis in ("stride", "pad", "dilation", "groups", "dgroups", "mask", "bias")]
            settings = Settings(*geometry, values["layout"] == "NHWC", values["dtype"] == "tf32")
            inputs, outputs = values["channels"]
            x, weight = (values["batch"], inputs, *values["size"]), (outputs, *values["kernel"], inputs // geometry[3])
            problem = Problem(settings, PRECISIONS[values["dtype"]].storage, x, weight)
            if each := tiling.choose(problem, Device((9, 0), 132, 232448)):
                chosen.add(dataclasses.replace(each, shares=1, clustered=False, bulk=False))
    assert {each for each in tiling.SHORTLIST if each.unit in ("wgmma", "split")} <= chosen
    assert any(each.tile[0] > 256 for each in chosen), "no tile needs two bulk copies"


def test_a_variants_marker_selects_only_the_records_that_have_it(records):
    assert may_select("tensor_attributes", "tile", records.ops["tile"].all_marks, records.ops)
    assert not may_select("tensor_attributes", "relu", records.ops["relu"].all_marks, records.ops)
    assert "nhwc_pass" in Case(records.subject("flip-nhwc_region-fp32-static")).markers


@pytest.mark.parametrize(
    ("variant", "message"),
    [
        (Variant("other", over=["colour"]), "unknown axis 'colour'"),
        (Variant("fp16"), "another lower-case identifier"),
        (Variant("other", routes=["plugin"]), "unknown route 'plugin'"),
    ],
)
def test_a_faulty_variant_is_refused(variant, message):
    with pytest.raises(BadInput, match=message):
        op("thing", variants=[variant])(lambda case: None)


def test_our_converters_may_not_give_up_a_form_that_a_target_may_refuse(project):
    project.mutate("conformance/convert/padded_ops.py", '({"transpose"}, _transpose),', "")
    run = project.pytest("--case=transpose-padded-fp32-*", "--case=roll-padded-fp32-*", "-m", "convert").run
    assert {(each.op, each.symptom) for each in run.results.values()} == {("transpose", "refused"), ("roll", None)}
