"""Faults that this field has shipped, injected into a copy of the project. The suite must fail on each."""

import pytest

LOWERING, KERNELS, BASE = "conformance/convert/ops/dcn.py", "plugins/dcnv2/common.cuh", "conformance/plugin/base.py"
gpu = pytest.mark.gpu


def fault(name, case, check, symptom, *edits, marks=()):
    return pytest.param(case, check, symptom, edits, id=name, marks=marks)


CURSOR_STAYS = (  # as when the reader's cursor does not move on, and the next field is read over this one
    BASE,
    "        frozen = {",
    "        if _PAYLOAD in given:\n            values['strides'] = values['dilations']\n        frozen = {",
)
FAULTS = [
    fault("a later field overwrites an earlier one", "fp32-stride2-plugin", "serialization", "reload", CURSOR_STAYS),
    fault(
        "the output dtype does not follow the input",
        "fp32-batch2-plugin",
        "build",
        "dtype",
        (BASE, "return [input_types[0]] * self.num_outputs", "return [trt.float16] * self.num_outputs"),
    ),
    fault(
        "groups ignored by the lowering",
        "fp16-groups2-lowered",
        "convert",
        "mismatch",
        (
            LOWERING,
            '    return op("Conv", columns,',
            '    columns = op("Gather", columns, np.arange(channels * taps) % (filters[1] * taps), axis=1)\n'
            '    return op("Conv", columns,',
        ),
    ),
    fault(
        "the lowering steps by the input's extent",
        "fp16-stride2-lowered",
        "convert",
        "mismatch",
        (LOWERING, "real(step))", 'op("Div", *(graph.cast(e[axis], "float32") for e in (size, out))))'),
    ),
    fault(
        "the lowering gets only the first sample right",
        "bf16-batch2-lowered",
        "convert",
        "mismatch",
        (
            LOWERING,
            'moves = reshape(graph.cast(offset, "float32")',
            'moves = reshape(graph.cast(op("Gather", offset, [0, 0]), "float32")',
        ),
    ),
    fault(
        "positions in half precision",
        "fp16-wide_image-lowered",
        "accuracy",
        "mismatch",
        (
            LOWERING,
            'op("Mul", position, unit)',
            'op("Mul", graph.cast(graph.cast(position, "float16"), "float32"), unit)',
        ),
        marks=gpu,
    ),
    fault(
        "an fp16 case runs in fp32",
        "fp16-groups2-lowered",
        "build",
        "dtype",
        ("conformance/convert/registry.py", "Graph(precision)", 'Graph(Precision("fp32", "float32", 24))'),
    ),
    fault(
        "offsets of the wrong extent are not refused",
        "invalid-mask_extent-plugin",
        "convert",
        "accepted",
        (LOWERING, "_require(fits,", "_require(True,"),
    ),
    fault(
        "the loaded plugin computes with the overwritten field",
        "fp32-stride2-plugin",
        "accuracy",
        "refused",
        CURSOR_STAYS,
        marks=gpu,
    ),
    fault(
        "the kernel runs in a stored dtype",
        "fp32-batch2-plugin",
        "accuracy",
        "mismatch",
        ("plugins/dcnv2/plugin.py", "inputs[0].dtype", '"float16"'),
        marks=gpu,
    ),
    fault(
        "groups ignored by the kernel",
        "fp16-groups2-plugin",
        "accuracy",
        "mismatch",
        ("plugins/dcnv2/general.cu", "channel = group * inputs + ", "channel = "),
        marks=gpu,
    ),
    fault(
        "the kernel uses the input's extent for the output's",
        "fp16-stride2-plugin",
        "accuracy",
        "mismatch",
        (
            "plugins/dcnv2/fused.cu",
            "row * p.ow + column, row, column}",
            "row * p.ow + column, (row * p.ow + column) / p.w, column}",
        ),
        marks=gpu,
    ),
    fault(
        "the kernel gets only the first sample right",
        "bf16-batch2-plugin",
        "accuracy",
        "mismatch",
        (KERNELS, "p.offset + at(p, place.image,", "p.offset + at(p, 0,"),
        marks=gpu,
    ),
    fault(
        "TF32 offered as fp32",
        "fp32-sum4608-lowered",
        "accuracy",
        "mismatch",
        ("conformance/runtime/edition.py", '"1" if tf32 else "0"', '"1"'),
        ("conformance/runtime/build.py", "config.set_flag if tf32 else config.clear_flag", "config.set_flag"),
        marks=gpu,
    ),
    fault(
        "an fp16 output 1% too large",
        "fp16-sum4608-lowered",
        "accuracy",
        ("bias", "mismatch"),
        ("conformance/convert/ops/basic.py", "factor.constant.item()", "factor.constant.item() * 1.005"),
        marks=gpu,
    ),
]


@pytest.mark.parametrize(("case", "check", "symptom", "edits"), FAULTS)
def test_the_suite_fails(checkout, case, check, symptom, edits):
    for edit in edits:
        checkout.edit(*edit)
    outcome = checkout.pytest("--case", f"dcnv2-{case}", "-m", check)
    result = outcome.of(check)
    assert (outcome.status, result.outcome) == (1, "failed")
    assert result.symptom in ([symptom] if isinstance(symptom, str) else symptom)
    assert f"replay: pytest --case dcnv2-{case} -m {check}" in outcome.output


def test_those_cases_are_in_the_pr_tier_and_pass_with_no_fault(checkout, records):
    cases = {f"dcnv2-{each.values[0]}" for each in FAULTS}
    assert all(records.config(case.rpartition("-")[0]).in_tier("pr") for case in cases)
    outcome = checkout.pytest(*(f"--case={case}" for case in cases))
    assert outcome.status == 0
    assert {each.case for each in outcome.run.results.values() if each.outcome == "passed"} == cases
