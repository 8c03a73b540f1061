"""Some of the defect benchmark's faults, each with one case that must show it."""

import shutil

import pytest
from project import ROOT

from benchmarks.defects.faults import FAULTS
from conformance.errors import NotRun

ON_CPU = {
    "a later field overwrites an earlier one": ("dcnv2-fp32-stride2-plugin", "serialization", "reload"),
    "the output dtype does not follow the input": ("dcnv2-fp32-batch2-plugin", "build", "dtype"),
    "groups ignored by the lowering": ("dcnv2-fp16-groups2-lowered", "convert", "mismatch"),
    "the lowering steps by the input's extent": ("dcnv2-fp16-stride2-lowered", "convert", "mismatch"),
    "the lowering gets only the first sample right": ("dcnv2-bf16-batch2-lowered", "convert", "mismatch"),
    "positions in half precision": ("dcnv2-fp16-wide_image-lowered", "convert", "mismatch"),
    "a half-precision output is 1% too large": ("dcnv2-fp16-sum4608-lowered", "convert", "bias mismatch"),
    "an fp16 case runs in fp32": ("dcnv2-fp16-groups2-lowered", "build", "dtype"),
    "offsets of the wrong extent are not refused": ("dcnv2-invalid-mask_extent-plugin", "convert", "accepted"),
    "elementwise_add is not in the NHWC pass": ("nhwc_region-fp32-residual", "convert", "transposes"),
    "look-alike subgraphs share one engine": ("engines-fp32-dynamic-plugin", "engine_cache", "engine"),
    "the cache's key leaves out the shapes": ("engines-fp32-dynamic-plugin", "engine_cache", "engine"),
    "the cache never hits after a restart": ("engines-fp32-dynamic-plugin", "engine_cache", "engine"),
}
ON_GPU = {
    "a later field overwrites an earlier one": ("dcnv2-fp32-stride2-plugin", "accuracy", "refused"),
    "the kernel runs in a stored dtype": ("dcnv2-fp32-batch2-plugin", "accuracy", "dtype"),
    "groups ignored by the kernel": ("dcnv2-fp16-groups2-plugin", "accuracy", "mismatch"),
    "the kernel uses the input's extent for the output's": ("dcnv2-fp16-stride2-plugin", "accuracy", "mismatch"),
    "the kernel gets only the first sample right": ("dcnv2-bf16-batch2-plugin", "accuracy", "mismatch"),
    "TF32 is offered as fp32": ("dcnv2-fp32-sum4608-lowered", "accuracy", "mismatch"),
    "a half-precision output is 1% too large": ("dcnv2-fp16-sum4608-lowered", "accuracy", "bias mismatch"),
}


@pytest.mark.parametrize("fault", ON_CPU)
def test_the_suite_fails(project, fault):
    for edit in FAULTS[fault].edits:
        project.mutate(*edit)
    assert_fails(project, *ON_CPU[fault])


@pytest.mark.gpu
@pytest.mark.parametrize("fault", ON_GPU)
def test_the_suite_fails_on_a_gpu(checkout, fault):
    FAULTS[fault].inject(checkout.path)
    assert_fails(checkout, *ON_GPU[fault])


def assert_fails(project, case, check, symptoms):
    outcome = project.pytest("--case", case, "-m", check)
    result = outcome.of(check)
    assert (outcome.status, result.outcome) == (1, "failed") and result.symptom in symptoms.split()
    assert f"replay: pytest --case {case} -m {check}" in outcome.output


def test_those_cases_are_in_the_pr_tier_and_pass_with_no_fault(project, records):
    cases = {case for table in (ON_CPU, ON_GPU) for case, _, _ in table.values()}
    assert all(records.subject(case.removesuffix("-plugin").removesuffix("-lowered")).in_tier("pr") for case in cases)
    outcome = project.pytest(*(f"--case={case}" for case in cases))
    assert outcome.status == 0
    assert {each.case for each in outcome.run.results.values() if each.outcome == "passed"} == cases


def test_every_fault_of_the_benchmark_still_applies(tmp_path):
    for fault in FAULTS.values():
        for file, _, _ in fault.edits:
            (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / file, tmp_path / file)
        fault.inject(tmp_path)
        for file in (file for file, _, _ in fault.edits if file.endswith(".py")):
            compile((tmp_path / file).read_text(), file, "exec")


def test_a_crash_of_the_baseline_is_not_counted_as_a_miss(tmp_path):
    from benchmarks.defects.__main__ import run

    for name, code in {"finds": "raise SystemExit(3)", "misses": "", "crashes": "import absent"}.items():
        (tmp_path / f"{name}.py").write_text(code)
    assert run(tmp_path, 3, "finds") and not run(tmp_path, 3, "misses")
    with pytest.raises(SystemExit, match="No module named 'absent'"):
        run(tmp_path, 3, "crashes")


def test_a_baseline_that_cannot_run_has_caught_nothing(monkeypatch):
    from benchmarks.defects import paddles_method

    def no_tensorrt(case_run):
        raise NotRun("TensorRT is not installed")

    monkeypatch.setattr(paddles_method, "passes", no_tensorrt)
    with pytest.raises(NotRun, match="TensorRT"):
        paddles_method.main(["lowered"], None)
