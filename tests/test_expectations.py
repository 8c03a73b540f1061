"""The kinds of expectation, on small models: the converted graph must pass, and a wrong answer must not."""

import dataclasses

import numpy as np
import pytest
from runs import result, run

from conformance.cases.case import Case
from conformance.cases.models import Model
from conformance.cases.point import FedProgram, Point, Tensor
from conformance.checks.registry import perform
from conformance.errors import Finding
from conformance.inputs import arrays
from conformance.oracle import sensitivity
from conformance.oracle.budget import Arithmetic
from conformance.oracle.compare import compare
from conformance.precision import PRECISIONS
from conformance.program.flow import Flow
from conformance.reference import saved_model
from conformance.reference.data import Reference
from conformance.results.history import gates
from conformance.results.verdict import decide
from conformance.stages.case_run import CaseRun
from conformance.system import folders
from conformance.targets.builtin import Builtin

paddle = pytest.importorskip("paddle", reason="not-run: Paddle is not installed")
F = paddle.nn.functional


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def linear(inputs, outputs, seed=0):
    layer = paddle.nn.Linear(inputs, outputs)
    layer.weight.set_value(normal(inputs, outputs, seed=seed + 100) / inputs**0.5)
    return layer


class Checked:
    """One model's case, with a way to judge other answers than the converted graph's."""

    def __init__(self, case_run):
        self.run = case_run
        self.expected = case_run.reference.points[0].outputs

    @property
    def result(self):
        return perform(self.run, "convert")

    @property
    def answer(self):
        return [each.values.reshape(each.shape).astype(each.dtype) for each in self.expected]

    def objection(self, *outputs, reference=None):
        try:
            finding = compare([outputs], (reference or self.run.reference).points, self.run.arithmetic).finding
        except Finding as raised:
            finding = raised
        return finding and finding.message


@pytest.fixture
def check(workers, tmp_path):
    from conformance.reference.in_paddle import export

    def make(function, *given, dtype="fp16"):
        named = {f"x{index}": array for index, array in enumerate(given)}
        model = saved_model.load(export.save(function, named, tmp_path), workers.store)
        weights = [Tensor.holding(name, array) for name, array in model.weights.items()]
        points = [arrays.from_arrays(model.inputs, named, PRECISIONS[dtype], "inputs")]
        config = Model("small", dtype, FedProgram(model.program, weights, points))
        return Checked(CaseRun(workers, Builtin(folders.discover()), Case(config)))

    return make


def detections(layer, x):
    """Two columns below 1 beside four in pixels."""
    y = F.sigmoid(layer(x))
    return paddle.concat([y[:, :2], y[:, 2:] * 640], 1)


def with_column(array, column, change):
    changed = array.copy()
    changed[..., column] = change(changed[..., column].astype(float))
    return changed


# Within a budget.


@pytest.mark.parametrize(("dtype", "gain"), [("fp16", 1.02), ("fp32", 1.0002)])
def test_large_columns_do_not_hide_an_error_in_a_small_one(check, dtype, gain):
    layer = linear(64, 6)
    model = check(lambda x: detections(layer, x), normal(100, 64), dtype=dtype)
    passed, [answer] = model.result, model.answer
    assert (passed.outcome, passed.expectation) == ("passed", "budget")
    assert passed.visible_error <= passed.visible_channel_error < gain - 1
    assert f"times what {dtype} rounding explains" in model.objection(with_column(answer, 1, np.zeros_like))
    for column in range(6):
        assert model.objection(with_column(answer, column, lambda each: each * gain))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, mask: F.softmax(x + (1 - mask) * -1e4),
        lambda x, mask: x.take_along_axis((mask.cumsum(1) - 1).astype("int64"), 1),
        lambda x, mask: x.take_along_axis((paddle.arange(8.0)[None] * 0.5).astype("int64").tile([16, 1]), 1) * mask,
    ],
)
def test_masks_and_positions_in_floats_do_not_widen_the_budget(check, function):
    model = check(function, normal(16, 8), np.tile(np.float32([1, 1, 1, 1, 1, 1, 0, 0]), (16, 1)))
    assert model.result.outcome == "passed" and model.result.visible_error < 0.01
    assert model.result.expectation == "budget" and not model.result.undecided


def test_a_result_is_true_to_the_error_that_it_says_it_could_see(check):
    first, second = linear(512, 512), linear(512, 8, seed=1)
    model = check(lambda x: second(F.gelu(first(x))), normal(6, 512))
    passed = model.result
    [[output]], _ = model.run.builder.call(model.run.target.evaluate, model.run.converted, model.run.feeds)
    for sign in (1, -1):
        assert model.objection(output * (1 + sign * passed.visible_error))
        assert not model.objection(output * (1 + sign * passed.visible_error / 4))
        for column in range(8):
            gain = 1 + sign * passed.visible_channel_error
            assert model.objection(with_column(output, column, lambda each, gain=gain: each * gain))


def test_a_result_below_the_normal_range_may_be_off_by_a_step_and_no_more(check):
    model = check(lambda x: x.prod(), np.full(43, 0.1, "float32"), dtype="fp32")
    step = 2.0**-149
    assert not model.objection(model.answer[0] + step / 2)
    assert model.objection(model.answer[0] + 30 * step)


def test_a_tiny_result_is_allowed_the_relative_error_of_an_ordinary_one(check):
    ordinary, tiny = (
        check(lambda x: x.prod(), np.full(2000, factor, "float32"), dtype="fp32").result.visible_error
        for factor in (1.001, 0.9585)  # the products are 7.4 and 1.5e-37
    )
    assert ordinary / 2 < tiny < ordinary * 2


def test_the_norm_of_a_constant_channel_may_be_off_by_the_rounding_of_its_mean(check):
    limits = paddle.to_tensor(np.array([-7.3, 9.0], "float32").reshape(2, 1, 1))
    model = check(lambda x: F.instance_norm(paddle.minimum(x, limits)), normal(1, 2, 10, 23), dtype="fp32")
    assert model.result.outcome == "passed"
    one_rounding = np.array([7.3 * 2.0**-24 / 1e-5**0.5, 0], "float32").reshape(2, 1, 1)
    assert not model.objection(model.answer[0] + one_rounding)
    assert model.objection(model.answer[0] + 1000 * one_rounding)


@pytest.mark.parametrize("norm", [lambda x: F.layer_norm(x, 2), lambda x: F.group_norm(x.reshape([8, 2, 1]), 1)])
def test_the_norm_of_two_numbers_may_be_shifted_by_the_rounding_of_their_mean(check, norm):
    x = normal(8, 1) + np.float32([40, 41])
    model = check(lambda x: norm(x * 3.0), x, dtype="fp32")
    one_rounding = np.float32(81 * 2.0**-24)
    assert model.result.outcome == "passed" and not model.objection(model.answer[0] + one_rounding)
    assert model.objection(model.answer[0] + 100 * one_rounding)


@pytest.mark.parametrize(("mode", "kind"), [("bilinear", "budget"), ("nearest", "one-of")])
def test_only_a_grid_sample_that_takes_the_nearest_pixel_has_ties(check, mode, kind):
    model = check(lambda x, grid: F.grid_sample(x, F.tanh(grid), mode), normal(1, 2, 60, 80), normal(1, 40, 40, 2))
    assert (model.expected[0].kind, model.result.outcome) == (kind, "passed")


def test_probabilities_that_round_to_zero_are_no_bias(check):
    layer = linear(64, 6000)
    assert check(lambda x: F.softmax(layer(x) * 6.0), normal(40, 64)).result.outcome == "passed"


def test_a_column_that_is_as_good_as_zero_says_nothing_of_what_a_pass_could_see(check):
    layer = linear(32, 6)
    layer.weight.set_value(layer.weight.numpy() * np.float32([1, 1, 1, 1, 1, 1e-6]))
    assert check(layer, normal(4, 32)).result.visible_channel_error < 0.1


@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_equal_terms_of_a_product_may_share_their_rounding_error(check, dtype):
    unit = PRECISIONS[dtype].unit
    barely_rounded_down = 1 + 0.9 * unit

    def product(x):
        return (F.relu(x) * 0.01 + barely_rounded_down).prod(axis=1) * paddle.to_tensor([-1.0, 0.5, 2.0])

    equal, different = (check(product, sign * np.abs(normal(3, 96)), dtype=dtype) for sign in (-1, 1))
    assert equal.result.outcome == "passed"
    assert equal.objection(equal.answer[0] * (1 + 96 * 20 * unit))
    assert dtype == "bf16" or different.objection(different.answer[0] * (1 + 96 * 2 * unit))


@pytest.mark.parametrize(("op", "largest"), [(F.log_softmax, 16.0), (paddle.logsumexp, 0.0)])
def test_the_logarithm_of_a_sum_near_one_may_be_off_by_a_rounding_of_its_terms(check, op, largest):
    far_apart = np.array([[0.0, -16.0], [-17.0, 0.0], [0.0, -5.0]], "float32") + largest
    model = check(lambda x: op(x, axis=1), far_apart, dtype="fp32")
    is_near_zero, one_rounding = np.abs(model.answer[0]) < 1e-6, max(largest, 1) * 2.0**-24
    assert is_near_zero.sum() == 2
    assert not model.objection(model.answer[0] + is_near_zero * one_rounding)
    assert model.objection(model.answer[0] + is_near_zero * 1e-4)


@pytest.mark.parametrize(
    "terms",
    [normal(8, 2048), np.abs(normal(8, 2048)), np.maximum(normal(8, 128), 2.5) / 25],
    ids=["of either sign", "positive", "mostly equal"],
)
def test_a_cumulative_sum_passes_each_rounding_on_to_the_later_elements(check, terms):
    model = check(paddle.cumsum, terms, dtype="fp32")
    assert not model.objection(np.cumsum(terms, dtype="float32"))
    with_a_term_lost = terms.copy()
    with_a_term_lost[1, 0] = 0
    assert model.objection(np.cumsum(with_a_term_lost, dtype="float32"))
    assert model.objection(np.cumsum(terms.astype("float16"), dtype="float32"))


def test_atan2_heeds_the_sign_of_a_zero(check):
    y, x = np.meshgrid(*[np.array([-2.0, -0.0, 0.0, 1e-40, 3.0], "float32")] * 2)
    assert check(paddle.atan2, y, x, dtype="fp32").result.outcome == "passed"


def test_the_last_state_of_an_rnn_is_allowed_the_error_of_its_last_output(check):
    paddle.seed(0)
    layer = paddle.nn.SimpleRNN(768, 6, activation="relu")
    output, state = (
        check(function, normal(16, 1, 768), dtype="fp32").result.visible_error
        for function in (lambda x: layer(x)[0], lambda x: layer(x)[1])
    )
    assert output / 2 < state < output * 2


def test_one_channel_that_leans_fails_though_each_element_is_within_budget(check):
    layer = linear(1024, 4)
    model = check(layer, normal(1000, 1024))
    leaning = with_column(model.answer[0], 2, lambda each: each + 0.006)
    assert "slice 2 of axis 1 is shifted" in model.objection(leaning)


def test_errors_that_are_all_too_large_fail_though_each_is_within_budget(check):
    layer = linear(512, 64)
    model = check(layer, normal(64, 512))
    noise = 5 * model.expected[0].spread.astype(float).mean() * np.sign(normal(64, 64, seed=5))
    assert "times as large as rounding explains" in model.objection((model.answer[0] + noise).astype(np.float16))


@pytest.mark.parametrize("op", ["square", "exp", "reciprocal"])
@pytest.mark.parametrize("dtype", ["fp16", "bf16"])
def test_no_element_of_a_pointwise_op_can_be_zeroed_for_its_neighbours_size(op, dtype):
    precision, random = PRECISIONS[dtype], np.random.default_rng(0)
    function, x = {
        "square": (np.square, 10 ** random.uniform(0.5, 2.4, 37)),
        "exp": (np.exp, random.uniform(-1, 10, 37)),
        "reciprocal": (np.reciprocal, 10 ** random.uniform(-4, 0, 37)),
    }[op]
    runs = [function(x * (1 + precision.unit * random.choice([-1, 1], 37))) for _ in range(8)]
    points = [Point("opt", [], [sensitivity.measure(function(x), runs, runs[0], precision)])]
    right = function(x).astype(precision.storage)
    assert not compare([[right]], points, Arithmetic(precision)).finding
    for at in range(37):
        assert compare([[np.where(np.arange(37) == at, 0, right)]], points, Arithmetic(precision)).finding


def test_the_matrix_sees_small_squares_beside_large_ones(workers, records):
    reference = workers.store.get(records.subject("square-bf16-static-shape37-large"))
    [expected] = reference.points[0].outputs
    for at in range(37):
        zeroed = np.where(np.arange(37) == at, 0, expected.values)
        assert compare([[zeroed]], reference.points, Arithmetic(PRECISIONS["bf16"])).finding


@pytest.mark.parametrize(("size", "resized"), [((40, 40), [150, 250]), ((7, 7), [10, 4])])
def test_a_right_resize_passes_in_fp32(check, size, resized):
    model = check(lambda x: F.interpolate(x, resized, mode="bilinear"), normal(1, 2, *size), dtype="fp32")
    assert model.result.outcome == "passed"
    assert model.objection(model.answer[0] * np.float32(1.0002))


def test_an_element_that_a_relu_cut_off_may_come_out_just_above_zero(check):
    """The second column is zero in every row, but only just, since its terms cancel."""
    layer = linear(2, 2)
    layer.weight.set_value(np.array([[1, 1], [1, -1.002]], np.float32))
    model = check(lambda x: F.relu(layer(x)), np.repeat(np.linspace(50, 90, 40, dtype=np.float32)[:, None], 2, 1))
    [answer] = model.answer
    assert not answer[:, 1].any() and model.result.outcome == "passed"
    assert not model.objection(answer + np.float16([0, 0.02]) * (np.arange(40) == 30)[:, None])
    assert model.objection(answer + np.float16([0, 2]))


# One of a set.


def tied_scores():
    """Classes 3 and 600 nearly tie in the first row. Every other row has a clear winner."""
    scores = normal(20, 700) * 0.1
    scores[np.arange(20), np.arange(20) * 30] = 5
    scores[0, [0, 3, 600]] = 0, 5, 4.998
    return scores


@pytest.mark.parametrize("offset", [0, 1], ids=["argmax", "after arithmetic"])
def test_a_label_at_a_tie_may_be_either_class_and_nothing_between(check, offset):
    model = check(lambda x: paddle.argmax(paddle.tanh(x * 0.1) * 1.5, 1) + offset, tied_scores())
    passed, [answer] = model.result, model.answer
    assert (passed.outcome, passed.expectation, passed.undecided) == ("passed", "one-of", 0.05)
    for label, right in ((3, True), (600, True), (42, False), (-1000, False), (4, False)):
        objection = model.objection(np.array([label + offset, *answer[1:]]))
        assert not objection if right else "one of a set" in objection and "may also be" in objection
    assert model.objection(np.array([*answer[:-1], 600]))


def test_too_many_labels_that_took_the_other_side_of_a_tie_fail(check):
    layer = linear(64, 5)
    model = check(lambda x: layer(x).argmax(1), normal(30000, 64))
    assert model.result.outcome == "passed"
    [labels], choices = model.answer, model.expected[0].choices
    labels[choices.at] = choices.values
    assert "each label of output 0 could be right, but" in model.objection(labels)


def test_a_quantized_value_takes_the_other_step_only_on_a_boundary(check):
    layers = paddle.nn.quant.format
    quantize, dequantize = (kind([127.0], [0.0]) for kind in (layers.LinearQuanter, layers.LinearDequanter))
    model = check(paddle.nn.Sequential(quantize, dequantize), np.array([2.5, 2.45, *range(62)], np.float32))
    [answer] = model.answer
    assert model.result.outcome == "passed" and list(answer[:2]) == [2, 2]
    assert not model.objection(np.float32([3, *answer[1:]]))
    assert model.objection(np.float32([2, 3, *answer[2:]]))


def test_elements_with_several_right_answers_do_not_count_toward_what_a_pass_could_have_seen(check):
    layers, first = paddle.nn.quant.format, linear(64, 32)
    quantize, dequantize = (kind([127.0], [0.0]) for kind in (layers.LinearQuanter, layers.LinearDequanter))
    model = check(paddle.nn.Sequential(quantize, dequantize, first), np.round(normal(4, 64) * 5) + np.float32(0.5))
    assert model.result.visible_error > 1e-3
    assert model.objection(model.answer[0] * (1 + model.result.visible_error))


def test_a_float_at_a_threshold_may_take_either_side_and_nothing_between(check):
    def gate(x):
        y = x * 0.7
        return paddle.where(y > 0.7, y + 100, y)

    model = check(gate, np.array([1.001, *np.linspace(-3, 0.5, 63)], np.float32))
    assert model.result.expectation == "one-of"
    for value, right in ((100.7, True), (0.7, True), (50, False), (-20, False)):
        assert (not model.objection(np.float16([value, *model.answer[0][1:]]))) == right


def test_a_rounded_number_may_lie_between_the_values_that_the_runs_gave(check):
    model = check(lambda x: (x * 997.0).astype("int32"), np.linspace(1, 2, 50, dtype=np.float32))
    [answer] = model.answer
    assert model.result.outcome == "passed" and not model.objection(answer + 1)
    assert model.objection(answer + 40)


def test_the_choices_survive_sampling_and_packing(check):
    layer = linear(64, 5)
    model = check(lambda x: layer(x).argmax(1), normal(30000, 64))
    sample = Reference.unpack(model.run.reference.sample(4000, model.run.arithmetic).pack(), "a sample")
    [labels], [expected] = model.answer, sample.points[0].outputs
    labels[expected.indices[expected.choices.at[0]]] = expected.choices.values[0]
    assert not model.objection(labels, reference=sample)
    clear = np.setdiff1d(np.arange(4000), expected.choices.at)[0]
    labels[expected.indices[clear]] += 1
    assert model.objection(labels, reference=sample)


# Rows as a set.


@pytest.fixture
def best_rows(check):
    layer = linear(64, 6)

    def pick(x):
        y = detections(layer, x)
        return paddle.gather(y, paddle.topk(y[:, 1], 100)[1])

    return check(pick, normal(20000, 64))


def test_rows_that_nearly_tie_may_swap_and_cross_the_cut(best_rows):
    passed = best_rows.result
    [[output]], _ = best_rows.run.builder.call(
        best_rows.run.target.evaluate, best_rows.run.converted, best_rows.run.feeds
    )
    assert not np.allclose(output, best_rows.answer[0], rtol=0.05)
    assert (passed.outcome, passed.expectation) == ("passed", "rows") and 0 < passed.undecided < 0.3
    packed = Reference.unpack(best_rows.run.reference.sample(16, best_rows.run.arithmetic).pack(), "a sample")
    assert not best_rows.objection(output, reference=packed)


def test_a_row_at_the_cut_must_be_one_of_the_candidates(best_rows):
    [answer], rows = best_rows.answer, best_rows.expected[0].rows
    [[every_row]] = best_rows.run.workers.store.outputs(*best_rows.run.saved.for_paddle(before_picking(best_rows)))
    assert len(rows.values) > 105
    nearest = np.abs(rows.values[100:, None] - every_row).max(2).min(1)
    assert np.median(nearest) < 0.01  # of 640 pixels, and a perturbed run is off by about one
    for spare in rows.values[100:105]:
        assert not best_rows.objection(np.vstack([answer[:-1], spare]).astype(answer.dtype))
        assert best_rows.objection(np.vstack([answer[:-1], spare + 8 * np.eye(6)[2]]).astype(answer.dtype))


def test_a_rank_that_often_changes_is_noise_and_a_label_is_not(check):
    layer = linear(64, 4)

    def ordered(x):
        boxes = paddle.gather(layer(x), paddle.topk(x[:, 0], 40)[1]) * 100
        ranks = (boxes[:, :1] * 1e-4 + 1).argsort(0).argsort(0)  # the keys are a rounding or two apart
        return paddle.concat([boxes, ranks.astype(x.dtype), paddle.ones([40, 1], x.dtype)], 1)

    model = check(ordered, normal(200, 64))
    assert model.result.outcome == "passed"
    [answer] = model.answer
    is_inner = (answer[:, 4] > 10) & (answer[:, 4] < 30)
    assert not model.objection(with_column(answer, 4, lambda ranks: np.where(is_inner, ranks + (-1) ** ranks, ranks)))
    assert model.objection(answer + np.eye(6, dtype=answer.dtype)[5])


def before_picking(model):
    flow = Flow(model.run.saved.program)
    return flow.part([next(node for node in flow.nodes if node.kind == "gather").inputs[0]], flow.feeds)


def test_wrong_rows_fail(best_rows):
    [answer] = best_rows.answer
    assert "match none" in best_rows.objection(with_column(answer, 1, np.zeros_like))
    assert "as a set of rows" in best_rows.objection(with_column(answer, 3, lambda each: each + 20))
    assert "one that is taken" in best_rows.objection(answer[[0, *range(99)]])
    assert "wrong order" in best_rows.objection(answer[::-1])
    assert "has shape" in best_rows.objection(answer[:-1])
    spare = best_rows.expected[0].rows.values[100].astype(answer.dtype)
    assert "not near the cut" in best_rows.objection(np.vstack([answer[1:], spare]))
    for column in range(6):
        assert best_rows.objection(with_column(answer, column, lambda each: each * 1.02))


def test_outputs_that_share_their_rows_are_matched_together(check):
    layer = linear(32, 400)
    model = check(lambda x: list(paddle.topk(layer(x), 20)), normal(3, 32))
    values, indices = model.answer
    assert model.result.outcome == "passed"
    assert "the table of outputs 0, 1, group 1," in model.objection(values, indices + np.array([[0], [1], [0]]))
    assert model.objection(values, indices[:, ::-1])
    assert model.objection(values[::-1], indices[::-1])


def test_rows_that_tie_exactly_may_be_any_of_them(check):
    x = -np.abs(normal(300))
    x[[7, 20, 99]] = 3, 2, 1
    model = check(lambda x: list(paddle.topk(F.relu(x * 2.0), 5)), x, dtype="fp32")
    values, _ = model.answer
    assert not model.objection(values, np.array([7, 20, 99, 298, 299]))


def test_the_number_of_detections_may_vary_at_the_threshold(check):
    """No converter is needed to judge an answer."""

    def nms(boxes, scores):
        kept, _, counts = paddle._C_ops.multiclass_nms3(boxes, scores * 0.5, None, 0.3, 10, 8, 0.5, False, 1.0, -1)
        return [kept, counts]

    corners = np.arange(6, dtype=np.float32)[None, :, None] * 50 + np.float32([0, 1, 30, 35])
    model = check(nms, corners, np.float32([[[1.8, 1.5, 1.2, 0.6001, 0.2, 0.1]]]))
    kept, counts = model.answer
    assert [each.kind for each in model.expected] == ["rows", "one-of"] and counts == [4]
    assert not model.objection(kept[:3], counts - 1) and not model.objection(kept[::-1], counts)
    assert "not near the cut" in model.objection(kept[1:], counts - 1)
    assert "near-ties allow 3 to 4 rows" in model.objection(kept[:2], counts - 2)


# Evidence.


@pytest.mark.parametrize(
    ("function", "cause", "advice"),
    [
        (lambda x: x.log().mean(1), "NaN everywhere", "positive"),
        (lambda x: (x + paddle.to_tensor([20.0] + [0.0] * 15)).argmax(1), "is 0 everywhere", "varies"),
        (lambda x: F.sigmoid(x + 30), "is 1 everywhere", "varies"),
        (lambda x: x[:, 5:2] * 2, "is empty", "finds something"),
        (lambda x: (x * 1e-3 + 100) - 100, "so zeros would pass", "more precise dtype"),
        (lambda x: x * 1e-3 + 100, "so the constant 100 would pass", "more precise dtype"),
    ],
)
def test_an_answer_that_a_constant_would_pass_for_is_inconclusive(check, function, cause, advice):
    found = check(function, normal(8, 16)).result
    assert found.outcome == "inconclusive" and cause in found.reason and advice in found.reason and "x0" in found.reason
    verdict = decide(run(1, found, dataclasses.replace(found, check="build", outcome="passed", budget_used=None)))
    assert (verdict.name, verdict.exit_status) == ("inconclusive", 1) and cause in verdict.reasons[0]


def test_one_blind_output_of_two_leaves_the_model_partly_proved(check):
    found = check(lambda x: [x * 2, F.relu(x - 50)], normal(8, 16)).result
    assert found.outcome == "passed" and "output 1 is 0 everywhere" in found.unproved


def test_a_single_number_is_evidence_unless_zero_would_pass(check):
    assert check(lambda x: x.abs().mean(), normal(8, 16)).result.outcome == "passed"


def test_an_op_with_other_evidence_is_only_partly_unproved():
    blind = result("op-a", outcome="inconclusive", reason="zeros", budget_used=0)
    assert decide(run(1, blind, result("op-b", budget_used=0.1))).name == "partial"
    assert decide(run(1, blind, result("op-a", "build"))).name == "inconclusive"


def test_a_case_of_the_matrix_is_drawn_until_its_answer_shows_something(workers, records):
    scalars = [config for config in records.subjects("relu").values() if config.axes["shape"] == ()]
    assert len(scalars) > 5
    for config in scalars:
        assert workers.store.get(config).points[0].outputs[0].values.item() != 0


def test_a_new_budget_is_not_drift_but_a_larger_error_still_is():
    old = run(1, result(budget_used=0.1, error_l2=1e-3))
    assert not gates.changes(old, run(2, result(budget_used=0.4, error_l2=1e-3), budget="2"))
    [change] = gates.changes(old, run(2, result(budget_used=0.4, error_l2=4e-3), budget="2"))
    assert (change.kind, change.worse) == ("accuracy", True)
