"""The budget against arithmetic done here in NumPy: right results must pass, and slightly wrong ones must not."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from conformance.cases.point import Point
from conformance.errors import Finding
from conformance.oracle import budget, sensitivity
from conformance.oracle.budget import FP32, Arithmetic
from conformance.oracle.compare import check_dtypes, compare
from conformance.oracle.expected import Expected
from conformance.precision import PRECISIONS

FP16 = PRECISIONS["fp16"]
LENGTHS = [36, 576, 4608]


def product(precision, terms, seed=0):
    random = np.random.RandomState(seed)
    a = random.randn(24, terms).astype(precision.storage).astype(float)
    b = (random.randn(terms, 32) / terms**0.5).astype(precision.storage).astype(float)

    def perturbed():
        return np.matmul(*(each * (1 + precision.unit * random.choice([-1, 1], each.shape)) for each in (a, b)))

    return a, b, sensitivity.measure(a @ b, [perturbed() for _ in range(8)], perturbed(), precision)


def accumulate(a, b, dtype):
    total = np.zeros((len(a), b.shape[1]))
    for start in range(0, len(b), 16):
        total = (total + a[:, start : start + 16] @ b[start : start + 16]).astype(dtype).astype(float)
    return total


def judge(output, expected, arithmetic):
    return compare([[output.astype(expected.dtype)]], [Point("opt", [], [expected])], arithmetic)


def tf32(array):
    return ((array.astype(np.float32).view(np.uint32) + 0x1000) & 0xFFFFE000).view(np.float32).astype(float)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(list(PRECISIONS)), st.sampled_from([1, *LENGTHS]), st.integers(0, 2**31))
def test_right_results_pass(name, terms, seed):
    precision, accumulator = PRECISIONS[name], FP16 if name == "fp16" else FP32
    a, b, expected = product(precision, terms, seed)
    if name == "tf32":
        a, b = tf32(a), tf32(b)
    found = judge(accumulate(a, b, accumulator.storage), expected, Arithmetic(precision, terms, accumulator))
    assert found.finding is None


@pytest.mark.parametrize("terms", LENGTHS)
@pytest.mark.parametrize("accumulator", [FP16, FP32])
def test_fp16_one_percent_too_large_fails(terms, accumulator):
    a, b, expected = product(FP16, terms)
    found = judge(accumulate(a, b, accumulator.storage) * 1.01, expected, Arithmetic(FP16, terms, accumulator))
    assert found.finding and found.bias_used > 1


def test_only_the_bias_test_sees_a_small_lean():
    a, b, expected = product(FP16, 4608)
    for wrong in (a @ b * 1.01, a @ b + 0.008):
        assert judge(wrong, expected, Arithmetic(FP16, 4608, FP16)).finding.symptom == "bias"


@pytest.mark.parametrize("terms", LENGTHS)
def test_tf32_offered_as_fp32_fails(terms):
    a, b, expected = product(FP32, terms)
    assert judge(tf32(a) @ tf32(b), expected, Arithmetic(FP32, terms)).finding.symptom == "mismatch"


def test_fp16_sums_fail_where_fp32_sums_were_promised():
    a, b, expected = product(FP16, 4608)
    assert judge(accumulate(a, b, "float16"), expected, Arithmetic(FP16, 4608, FP32)).finding


def test_paddles_own_reference_rejects_both_faults(workers, records):
    for name, spoil in (("fp16", lambda values: values * 1.01), ("fp32", tf32)):
        reference = workers.store.get(records.subject(f"dcnv2-{name}-sum4608"))
        [expected], precision = reference.points[0].outputs, PRECISIONS[name]
        right, arithmetic = expected.values.reshape(expected.shape), Arithmetic(precision, reference.terms, precision)
        assert reference.terms == 4608
        assert not judge(right, expected, arithmetic).finding
        assert judge(spoil(right), expected, arithmetic).finding


def test_a_failure_says_where_and_how_much():
    a, b, expected = product(FP16, 36)
    output = a @ b
    output[3:5, 31] += 1
    found = judge(output, expected, Arithmetic(FP16, 36))
    assert "2 elements of 768, within [3:5, 31:32]" in found.finding.message
    assert [np.argwhere(np.array(axis) > 1).ravel().tolist() for axis in found.error_map["axes"]] == [[3, 4], [23]]


def test_unwritten_elements_show_even_outside_a_sample():
    a, b, expected = product(FP16, 36)
    sample, output = expected.sample(64), (a @ b).astype(np.float16)
    assert not judge(output, sample, Arithmetic(FP16, 36)).finding
    output.view(np.uint16).flat[np.setdiff1d(np.arange(768), sample.indices)[5]] = 0xFFFF
    found = judge(output, sample, Arithmetic(FP16, 36))
    assert (found.finding.symptom, found.sampled) == ("unwritten", True)


@pytest.mark.parametrize("extreme", [1e5, np.inf, np.nan])
def test_an_element_that_is_not_finite_outside_a_sample_is_wrong_only_if_paddles_are_all_finite(extreme):
    a, b, expected = product(FP16, 36)
    outside = np.setdiff1d(np.arange(768), expected.sample(64).indices)[5:9]
    values, output = expected.values.copy(), (a @ b).astype(np.float16)
    with np.errstate(over="ignore"):
        values[outside] = output.flat[outside] = extreme
    assert not judge(output, dataclasses.replace(expected, values=values).sample(64), Arithmetic(FP16, 36)).finding
    assert "outside the sample" in judge(output, expected.sample(64), Arithmetic(FP16, 36)).finding.message
    output.flat[np.setdiff1d(np.arange(768), [*outside, *expected.sample(64).indices])[0]] = np.nan
    found = judge(output, dataclasses.replace(expected, values=values).sample(64), Arithmetic(FP16, 36))
    assert bool(found.finding) == np.isfinite(extreme)  # an overflow excuses no NaN


@pytest.mark.parametrize(("wrong", "hint"), [(-1, "never have been written"), (-0x01010102, "outside one was read")])
def test_an_integer_with_the_bits_of_a_fresh_buffer_is_explained(wrong, hint):
    expected = Expected((2,), "int32", np.array([4, 5], "int32"))
    assert hint in judge(np.array([4, wrong], "int32"), expected, Arithmetic(FP32)).finding.message
    assert hint not in judge(np.array([4, 6], "int32"), expected, Arithmetic(FP32)).finding.message


@pytest.mark.parametrize(("byte", "is_unwritten"), [(0xFF, True), (1, False)])
def test_a_boolean_with_the_bits_of_a_fresh_buffer_is_explained(byte, is_unwritten):
    expected = Expected((2,), "bool", np.array([True, False]))
    found = compare([[np.full(2, byte, np.uint8).view(bool)]], [Point("opt", [], [expected])], Arithmetic(FP32))
    assert ("never have been written" in found.finding.message) == is_unwritten


def test_nan_and_infinity_must_match():
    exact = np.array([np.nan, np.inf, 1e6, 1.0])
    expected = sensitivity.measure(exact, [exact], exact, FP16)
    assert not judge(np.array([np.nan, np.inf, np.inf, 1]), expected, Arithmetic(FP16)).finding
    for wrong in ([0, np.inf, np.inf, 1], [np.nan, -np.inf, np.inf, 1], [np.nan, np.inf, np.inf, np.nan]):
        assert judge(np.array(wrong), expected, Arithmetic(FP16)).finding


def test_integers_are_exact_past_the_range_of_floats():
    expected = Expected((2,), "int64", np.array([1, 2**60]))
    assert not judge(np.array([1, 2**60]), expected, Arithmetic(FP32)).finding
    assert judge(np.array([1, 2**60 + 1]), expected, Arithmetic(FP32)).finding


def test_count_shape_and_dtype_come_before_values():
    expected = Expected((2,), "float16", np.zeros(2))
    with pytest.raises(Finding, match="has shape"):
        judge(np.zeros((1, 2)), expected, Arithmetic(FP16))
    with pytest.raises(Finding, match="2 outputs"):
        check_dtypes(["float16"] * 2, [expected])
    with pytest.raises(Finding, match="is float32"):
        check_dtypes(["float32"], [expected])


def test_an_element_at_a_jump_may_land_on_either_side_and_loosens_no_other():
    def step(x):
        return np.where(x > 1, x + 100, x)

    random, x = np.random.RandomState(0), np.array([1.0002, *np.linspace(-3, 0.5, 63)])
    perturbations = [budget.DISCONTINUITY_PROBE * FP16.unit * random.choice([-1, 1], x.shape) for _ in range(8)]
    expected = sensitivity.measure_discontinuous(
        step(x), [(step(x * (1 + e)), step(x * (1 - e))) for e in perturbations], FP16
    )
    for output, fine in ((step(x), True), (x, True), (step(x) + 0.05 * (np.arange(64) == 9), False)):
        assert (judge(output, expected, Arithmetic(FP16)).finding is None) == fine


@pytest.mark.parametrize(
    ("exact", "output", "fine"),
    [(65500, np.inf, True), (60000, np.inf, False), (-65500, np.inf, False), (1e6, np.inf, True), (1e6, 65504, False)],
)
def test_only_what_lies_at_the_end_of_the_range_may_become_infinite(exact, output, fine):
    values = np.array([exact, 1.0, 2.0])
    expected = sensitivity.measure(values, [values * (1 + FP16.unit)], values, FP16)
    assert (judge(np.array([output, 1.0, 2.0]), expected, Arithmetic(FP16)).finding is None) == fine


def test_an_element_that_overflows_loosens_no_other():
    values = np.array([1e9, 1.0, 2.0])
    expected = sensitivity.measure(values, [values * (1 + FP16.unit)], values, FP16)
    assert judge(np.array([np.inf, 1.1, 2.0]), expected, Arithmetic(FP16)).finding.symptom == "mismatch"
