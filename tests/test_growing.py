"""`conformance check` on decoders, and on other models whose sizes depend on the data."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    folder = tmp_path_factory.mktemp("growing")
    subprocess.run([sys.executable, Path(__file__).with_name("growing_models.py"), folder], check=True)
    return folder


@pytest.fixture
def check(models, project):
    def run(name, *options, checks="convert"):
        return project.conformance("check", models / name, f"--checks={checks}", "--results=results.jsonl", *options)

    return run


@pytest.mark.parametrize("name", ["decoder", "from_zeros", "listed", "regions", "spectrum"])
def test_it_converts_whole_and_builds(check, name):
    outcome = check(name, checks="convert,build")
    assert outcome.status == 0 and "Passed: 2 passed" in outcome.output


@pytest.mark.parametrize("wrong", ["axis.count.extent + 1", "axis.count.extent - 1"])
def test_a_decoder_fails_if_the_mask_of_its_cache_is_off_by_one(check, project, wrong):
    project.mutate("conformance/convert/padding.py", "< axis.count.extent, fill", f"< {wrong}, fill")
    assert check("decoder", "--no-blame").of("convert").symptom == "mismatch"


def test_a_decoder_may_go_another_way_after_a_tie_but_not_before(check, project):
    outcome = check("tied")
    assert outcome.status == 0 and "the decoder's answer after 3 of its 7 rounds" in outcome.output
    other_way = project.spoil("argmax", "result + result.equals(0).to(result.dtype)")
    assert check("tied", other_way).status == 0
    too_early = project.spoil("argmax", "result + result.equals(2).to(result.dtype)")
    assert check("tied", too_early, "--no-blame").of("convert").symptom == "mismatch"


def test_a_loop_with_no_bound_takes_one_from_the_option_and_fails_past_it(check):
    assert "sets no bound on the rounds: pass --max-length" in check("endless").of("convert").reason
    assert check("endless", "--max-length=12", checks="convert,build").status == 0
    outcome = check("endless", "--max-length=1", "--no-blame")
    assert outcome.status == 1 and "pass a larger --max-length" in outcome.of("convert").reason


def test_a_mask_is_clamped_to_fp16_unless_that_changes_the_answer(check):
    outcome = check("masked", "--dtype=fp16")
    assert outcome.status == 0 and "holds -1e+09, which is clamped to the range of fp16" in outcome.output
    assert "where number 1 overflows fp16" in check("mask_matters", "--dtype=fp16").of("convert").reason


def test_equal_keys_keep_their_order_and_the_user_is_told(check):
    outcome = check("sorted_mask")
    assert outcome.status == 0 and "Pass stable=True" in outcome.output


@pytest.mark.parametrize("name", ["tied_best", "in_place", "peaked"])
def test_equal_scores_an_overwritten_input_and_a_peaked_softmax_raise_no_alarm(check, name):
    assert check(name).of("convert").outcome == "passed"


def test_a_random_op_is_refused_by_name(check):
    assert check("noisy").of("convert").reason.startswith("uniform: it draws random numbers")


def test_a_dynamic_axis_that_is_too_long_for_cumprod_is_refused(check):
    assert check("running_product", "--shape=x=1x40").status == 0
    assert "its axis has 5000 elements" in check("running_product", "--shape=x=1x2:1x9:1x5000").of("convert").reason


def test_an_extent_of_0_is_refused_only_if_all_inputs_are_empty(check, project):
    np.save(project.path / "empty.npy", np.zeros((1, 0), "float32"))
    np.save(project.path / "full.npy", np.float32([[0, 1, 2]]))
    outcome = check("joined", "--inputs=empty.npy")
    assert outcome.status == 2 and "x has an extent of 0, so there is nothing to compare" in outcome.output
    assert check("joined", "--inputs=full.npy").status == 0
