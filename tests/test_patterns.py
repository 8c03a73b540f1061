"""Plugins that take the place of several ops."""

import numpy as np
import onnx
import paddle
import paddle.nn.functional as F
import pytest

from conformance.convert import fusing
from conformance.program import model
from conformance.reference.in_paddle import export

EXAMPLE = "--plugins=docs/examples/add_relu"


def saved(folder, function, **shapes):
    folder.mkdir(parents=True, exist_ok=True)
    return export.save(function, {name: np.zeros(shape, "float32") for name, shape in shapes.items()}, folder)


@pytest.fixture
def fuse(workers, records, tmp_path):
    """Return the nodes that one of the suite's patterns gives in a function, and the note on its misses."""

    def fused(name, function, **shapes):
        text = saved(tmp_path, function, **shapes).with_suffix(".json").read_bytes()
        weights = {value.name: np.ones(value.shape, value.dtype) for value in model.parse(text).parameters}
        program = model.read(text, weights)
        notes = fusing.fuse(program, [workers.store.pattern(records.ops[name])])
        return [node for node in program.nodes if isinstance(node, fusing.Fused)], notes.get(name)

    return fused


def attention(maps=((5, 9), (3, 2)), corners=False, order=(0, 1), as_image=lambda height, width: (height, width)):
    """Deformable attention with other reshapes, and another order of statements and factors, than the record's."""

    def attend(values, locations, weights):
        batch, _, heads, channels = values.shape
        queries, points = locations.shape[1], locations.shape[4]
        shares = weights.transpose([0, 2, 1, 3, 4]).reshape([batch * heads, 1, queries, -1])
        levels, grids = values.split([height * width for height, width in maps], -3), locations * 2 - 1
        samples = []
        for pixels, level, size in zip(levels, order, maps, strict=True):
            image = pixels.reshape([batch, -1, heads * channels]).transpose([0, 2, 1])
            grid = grids[:, :, :, level].transpose([0, 2, 1, 3, 4]).reshape([batch * heads, queries, points, 2])
            samples.append(
                F.grid_sample(image.reshape([batch * heads, -1, *as_image(*size)]), grid, align_corners=corners)
            )
        sums = (shares * paddle.stack(samples, 3).reshape([0, 0, 0, -1])).sum(3)
        return sums.reshape([batch, -1, queries]).transpose([0, 2, 1])

    return attend


ATTENDED = {"values": (3, 51, 2, 4), "locations": (3, 13, 2, 2, 5, 2), "weights": (3, 13, 2, 2, 5)}


def test_a_pattern_is_found_at_sizes_and_in_a_spelling_that_its_record_does_not_have(fuse):
    [node], note = fuse("ms_deform_attn", attention(), **ATTENDED)
    assert [value.name for value in node.inputs] == list(ATTENDED) and note is None
    assert [part.inputs[0].shape[2:] for part in node.parts if part.kind == "grid_sample"] == [(5, 9), (3, 2)]


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (
            {"corners": True},
            "since grid_sample number 1 has align_corners=True, where all the record's cases have False",
        ),
        ({"order": (1, 0)}, "slice number 1 reads 1, where all the record's cases have 0"),
        ({"as_image": lambda height, width: (2 * height, width)}, "its axis 1 always equals axis 3 of values"),
    ],
)
def test_a_near_miss_is_left_alone_and_says_where_it_differs(fuse, change, said):
    nodes, note = fuse("ms_deform_attn", attention(**change), **ATTENDED)
    assert not nodes and said in note


@pytest.mark.parametrize(
    ("before", "skip", "said"),
    [
        (lambda x, skip: x + skip, (1, 1, 6), "always equals axis 0 of skip"),
        (lambda x, skip: x - skip, (4, 3, 6), "which reads subtract number 1, where the pattern has add"),
        (lambda x, skip: (x + skip).reshape([3, 4, 6]), (4, 3, 6), "reads a reshaped tensor"),
        (lambda x, skip: (x + skip) * 2, (4, 3, 6), "reads scale number 1"),
    ],
)
def test_other_ops_and_broadcasts_are_no_match(fuse, before, skip, said):
    norm = paddle.nn.LayerNorm(6)
    nodes, note = fuse("skip_layer_norm", lambda x, skip: norm(before(x, skip)), x=(4, 3, 6), skip=skip)
    assert not nodes and said in note


def test_reshapes_that_do_nothing_and_dropout_are_looked_through_and_an_open_attribute_is_the_models(fuse):
    norm, dropout = paddle.nn.LayerNorm(6, 1e-3), paddle.nn.Dropout()

    def block(x, skip):
        return norm(dropout((skip + x).flatten(0, 1).reshape([4, 3, 6])))

    [node], _ = fuse("skip_layer_norm", block, x=(4, 3, 6), skip=(4, 3, 6))
    assert node["epsilon"] == pytest.approx(1e-3) and [each.constant is None for each in node.inputs] == [1, 1, 0, 0]


def test_the_example_passes_its_matrix(project):
    outcome = project.pytest(EXAMPLE, "-m", "add_relu and (convert or build)", "--tier=smoke")
    assert outcome.status == 0 and {each.outcome for each in outcome.run.results.values()} == {"passed"}
    assert all(each.execution for each in outcome.run.results.values() if each.check == "build")


def blocks(x, y):
    total = x + y
    first = F.relu(total)
    second = F.relu(paddle.sin(x) + first)
    return second * total, F.relu(second + y[:1])


def test_a_model_gets_the_plugin_in_each_place_also_from_a_bundle_and_keeps_an_inner_value_that_is_read(project):
    prefix = saved(project.path / "model", blocks, x=(5, 9), y=(5, 9))
    for given in ([prefix, "--write-bundle=model.zip"], ["model.zip"]):
        outcome = project.conformance("check", *given, EXAMPLE, "--checks=convert,build", "--results=results.jsonl")
        assert outcome.status == 0 and "PaddleGeneric is in 2 places" in outcome.output
        assert "It misses at relu number 3, " in outcome.output and "has the shape" in outcome.output


def test_a_pattern_that_matches_nowhere_is_refused_with_its_nearest_miss(project):
    prefix = saved(project.path / "model", lambda x, y: F.relu(x + y), x=(2, 5, 9), y=(2, 5, 9))
    outcome = project.conformance("check", prefix, EXAMPLE)
    assert outcome.status == 2 and "x has 3 axes, where the record's cases have" in outcome.output


_WRONG = """
from conformance.convert.registry import converter

@converter("add_relu", route="plugin")
def add_relu(graph, node):
    return (graph.term(node.inputs[0]) - graph.term(node.inputs[1])).then("Relu")
"""


def test_a_wrong_plugin_is_named_by_its_pattern(project):
    project.write("docs/examples/add_relu/convert.py", _WRONG)
    prefix = saved(project.path / "model", lambda x, y: F.relu(x.sin() + y.cos()).exp().tanh(), x=(5, 9), y=(5, 9))
    outcome = project.conformance("check", prefix, EXAMPLE, "--checks=convert")
    assert outcome.status == 1 and "the plugin for the pattern add_relu, which ends at relu number 1" in outcome.output


@pytest.mark.parametrize(
    ("refused", "said"),
    [("graph.inputs[1] in tensors", "1 of the places keep their own ops, for add_relu: the"), ("True", "unsupported")],
)
def test_a_place_that_the_plugin_refuses_keeps_its_ops_unless_all_do(project, refused, said):
    condition = "not all(is_float(value.dtype) for value in (tensors[0], *node.outputs))"
    project.mutate("conformance/convert/generic.py", condition, refused)
    prefix = saved(project.path / "model", blocks, x=(5, 9), y=(5, 9))
    outcome = project.conformance("check", prefix, EXAMPLE, "--checks=convert")
    assert said in outcome.output and bool(outcome.status) == (refused == "True")


_TWO_RESULTS = """
from conformance.ops import Setup, op

@op("both", axes={"shape": [(2, 5), (3, 7)]}, dtypes=["fp32"], routes=["plugin"], pattern=True)
def both(case: Setup):
    x = case.input("x", case.shape).exp()
    return x.sin(), x.cos()
"""
_ITS_CONVERTER = """
from conformance.convert.registry import converter

@converter("both", route="plugin")
def both(graph, node):
    x = graph.term(node.inputs[0]).then("Exp").then("Neg").then("Abs")
    return x.then("Sin"), x.then("Cos")
"""


def test_a_pattern_with_two_results_replaces_both_even_if_one_is_read_before_the_other_is_made(project):
    project.write("both/op.py", _TWO_RESULTS)
    project.write("both/convert.py", _ITS_CONVERTER)

    def function(x):
        x = x.tanh().exp()
        early = x.cos() * 3
        return x.sin() + early

    prefix = saved(project.path / "model", function, x=(4, 6))
    outcome = project.conformance("check", prefix, "--plugins=both", "--export=out")
    kinds = [node.op_type for node in onnx.load(project.path / "out/model.onnx").graph.node]
    assert outcome.status == 0 and [kinds.count(kind) for kind in ("Exp", "Abs", "Sin", "Cos")] == [1, 1, 1, 1]
