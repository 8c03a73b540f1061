"""INT8 and FP8: quantized models, and whether the cases notice the usual faults."""

import json

import pytest

from conformance.run.models.preparing import PreparedModels
from conformance.run.settings import Settings
from conformance.runtime.inspector import in_eight_bits
from conftest import save_in_both_formats

CONVERTERS = "conformance/convert/ops/quantization.py"
FAULTS = {
    "a scale on the wrong axis": (
        "int8_conv2d-fp32-*channels16x16-*-plain-channel-*",
        "zero_point, axis=grid.axis)",
        "zero_point, axis=None if grid.axis is None else 1 - grid.axis)",
    ),
    "127 taken for 128": ("int8_dequantize-fp16-*-tensor", "float64) / self.largest", "float64) / (self.largest + 1)"),
    "ties rounded the other way": ("int8_ties-fp32-static-weight", "np.rint(scaled)", "np.floor(scaled + 0.5)"),
    "no saturation": ("int8_ties-fp32-static-weight", "scaled = np.clip(scaled, self.lowest, self.largest)", "pass"),
    "a Q/DQ pair dropped": (
        "*8_pool2d-fp16-*-max-*",
        'if node.attributes.get("only_observer"):',
        "if True:",
    ),
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return save_in_both_formats("quantized_models.py", tmp_path_factory.mktemp("quantized"))


def test_a_model_from_paddles_own_quantizer_passes_in_both_formats(cli, models):
    status, said = cli("check", models / "new", models / "old", "--dtype=fp32", "--dtype=fp16", "--checks=convert")
    assert status == 0 and "Passed: 4 passed" in said


@pytest.mark.parametrize("fault", FAULTS)
def test_an_injected_fault_is_caught(project, fault):
    cases, old, new = FAULTS[fault]
    project.mutate(CONVERTERS, old, new)
    results = project.pytest(f"--case={cases}", "-m", "convert", "-x").run.results.values()
    assert {each.symptom for each in results} & {"mismatch", "bias", "noise"}


def test_a_bad_scale_is_refused_by_name(project):
    results = project.pytest("--case=*8_*quantize-invalid-*").run.results.values()
    assert len(results) == 12
    assert all(each.outcome == "passed" and "the scale 'scale'" in each.reason for each in results)


def test_the_inspector_tells_which_layers_read_eight_bits():
    def layer(kind, datatype):
        return {"Name": "a", "LayerType": kind, "Inputs": [{"Name": "x", "Format/Datatype": datatype}]}

    layers = [layer("gemm", "Int8"), layer("kgen", "Int8"), layer("CaskConvolution", "Half"), layer("gemm", "FP8")]
    assert in_eight_bits(json.dumps({"Layers": layers})) == [True, False, True]


def test_a_quantized_model_has_the_limit_of_eight_bits_and_any_other_that_of_its_dtype(saved_models, models):
    prepared = PreparedModels(Settings.of_models([models / "new", saved_models / "deep"], checks=["convert"]))
    prepared.open_store().close()
    assert [job.case.subject.max_error for job in prepared.jobs] == [0.05, 0.001]
