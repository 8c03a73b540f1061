"""Bad settings, bad files and an author's slips each give one line that names the cause."""

import dataclasses
import resource
import shutil
import zipfile

import numpy as np
import onnx.parser
import pytest
from runs import result, run, save

from conformance.errors import Finding
from conformance.reference.data import Reference

ROLL = "--case=roll-fp32-past_extent", "-m", "convert or build"
LERP = "docs/examples/lerp"


def assert_stopped_with(outcome, words):
    assert outcome.status == 2 and words in outcome.output
    assert "Traceback" not in outcome.output and len(outcome.output.strip().splitlines()) <= 3


def limit_file_size(size):
    """As on a full disk, no file can grow past `size`."""
    return lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


@pytest.mark.parametrize(
    ("variable", "value", "words"),
    [
        ("CONFORMANCE_TENSORRT", "trt", "CONFORMANCE_TENSORRT is 'trt'"),
        ("CONFORMANCE_CACHE", "/proc/cache", "cannot write to the cache /proc/cache"),
    ],
)
def test_a_bad_setting(project, saved_models, variable, value, words):
    project.environment[variable] = value
    assert_stopped_with(project.pytest(*ROLL), words)
    assert_stopped_with(project.conformance("check", saved_models / "overflow"), words)


@pytest.mark.new_process
def test_a_bad_setting_under_xdist(project):
    project.environment["CONFORMANCE_CACHE"] = "/proc/cache"
    outcome = project.pytest(*ROLL, "-n2")
    assert outcome.status == 2 and outcome.output.count("cannot write to the cache") == 1
    assert "Traceback" not in outcome.output


@pytest.mark.new_process
def test_a_full_cache(project):
    project.environment["PYTHONDONTWRITEBYTECODE"] = "1"  # or it would leave bytecode that is cut off
    project.environment["CONFORMANCE_CACHE"] = str(project.path / "cache")
    outcome = project.conformance("run", "-q", "--case=conv2d-fp16-sum4608", preexec_fn=limit_file_size(10_000))
    assert_stopped_with(outcome, "cannot write to the cache")


def test_a_working_folder_that_cannot_be_written(project):
    (project.path / ".conformance").symlink_to("/proc")
    outcome = project.conformance("run", "-q", "-p", "no:cacheprovider", *ROLL)
    assert_stopped_with(outcome, "cannot write .conformance")


@pytest.mark.parametrize(
    ("size", "words"), [(600, "cannot write results.jsonl"), (20_000, "cannot write results.html")]
)
@pytest.mark.new_process
def test_a_full_disk_leaves_nothing_green(project, size, words):
    arguments = "run", "-q", *ROLL[:2], "convert", "--results=results.jsonl"
    assert project.conformance(*arguments).status == 0
    outcome = project.conformance(*arguments, preexec_fn=limit_file_size(size))
    assert outcome.status == 2 and words in outcome.output and "Traceback" not in outcome.output
    assert outcome.run.gaps and not (project.path / "results.html").exists()


def test_a_damaged_compressed_npz(cli, saved_models, tmp_path):
    np.savez_compressed("in.npz", image=np.zeros((1, 3, 40, 8)))
    data = bytearray((tmp_path / "in.npz").read_bytes())
    data[62:80] = b"\xff" * 18
    (tmp_path / "in.npz").write_bytes(data)
    status, output = cli("check", saved_models / "overflow", "--inputs=in.npz")
    assert status == 2 and "in.npz is damaged" in output


@pytest.mark.parametrize("depth", [500, 100_000])
def test_a_deeply_nested_result_file(cli, tmp_path, depth):
    file = save(tmp_path, run(1, result(error_map={"axes": "here"})))
    file.write_text(file.read_text().replace('"here"', "[" * depth + "]" * depth))
    status, output = cli("report", file, "-o", "r.html")
    assert status == 2 and "day1.jsonl:2: " in output


def test_a_bundle_that_declares_a_huge_tensor(project):
    project.conformance("bundle", *ROLL, "-j1", "-o", "b.zip")
    with zipfile.ZipFile(project.path / "b.zip") as good, zipfile.ZipFile(project.path / "huge.zip", "w") as bad:
        bad.writestr("manifest.json", good.read("manifest.json"))
        reference = Reference.unpack(good.read("roll-fp32-past_extent"), "it")
        inputs = reference.points[0].inputs
        inputs[0] = dataclasses.replace(inputs[0], shape=(2_000_000, 80_000))
        bad.writestr("roll-fp32-past_extent", reference.pack())
    assert_stopped_with(project.pytest(*ROLL, "--bundle=huge.zip"), "160,000,000,000 elements, and the limit is")


def test_a_failing_model_with_a_long_name_gets_its_reproduction(project, saved_models):
    model = shutil.copytree(saved_models / "overflow", project.path / ("模" * 80))
    outcome = project.conformance("check", model, "--dtype=fp16", "--shape=image=1x3x4x8", "--results=results.jsonl")
    assert outcome.status == 1 and outcome.of("convert").reproduction


@pytest.mark.parametrize(
    ("file", "old", "new", "words"),
    [
        ("convert.py", '"lerp", route', '"lerpp", route', ["convert.py:8", "is registered as 'lerpp'"]),
        ("convert.py", "    return graph.plugin", "    graph.plugin", ["convert.py:8", "is a `return` missing"]),
        ("convert.py", "float(weight.constant.item())", 'node["w"]', ['convert.py", line 13', "Its attributes are"]),
        ("plugin.py", "return [shapes[0]]", "return [shapes[7]]", ['plugin.py", line 24', "IndexError"]),
    ],
)
def test_an_authors_slip(project, file, old, new, words):
    project.edit(f"{LERP}/{file}", old, new)
    outcome = project.pytest(f"--plugins={LERP}", "--case=lerp-fp32-static-*", "-m", "build", "-x")
    reason = next(iter(outcome.run.results.values())).reason
    assert outcome.status == 1 and all(each in reason for each in words)


def test_a_converter_that_is_registered_with_its_dialect(project):
    project.edit(f"{LERP}/convert.py", '"lerp", route', '"pd_op.lerp", route')
    assert_stopped_with(project.pytest(f"--plugins={LERP}", "-m", "lerp"), "convert.py:8: name the op 'lerp'")


def test_settings_keep_their_types_under_postponed_annotations(project):
    project.edit(f"{LERP}/plugin.py", "import math\n", "from __future__ import annotations\nimport math\n")
    line = "        if shapes[0] !="
    project.edit(f"{LERP}/plugin.py", line, "        assert self.settings.share in (0.25, -1.5)\n" + line)
    assert project.pytest(f"--plugins={LERP}", "--case=lerp-fp32-static-*", "-m", "build").status == 0


def build(graph):
    from conformance.runtime.build import build
    from conformance.runtime.host import Span

    model = onnx.parser.parse_model(f'<ir_version: 9, opset_import: ["": 22]> g (float[1,2,2,3] x) => {graph}')
    build(model, {"x": Span("float32", ((1, 2, 2, 3),) * 3)}, False, False)


@pytest.mark.parametrize(
    ("graph", "words"),
    [
        ("(float[2] y) { y = MatMul(x, x) }", "MatMul node"),
        ("(float[2] y) { y = Bernoulli(x) }", "Bernoulli node"),
        ("(float[2] y) { y = MaxPool(x) }", "MaxPool node"),
    ],
)
def test_a_parse_error_names_the_node_and_nothing_unrelated(graph, words):
    with pytest.raises(Finding, match=words) as caught:
        build(graph)
    assert "driver version" not in str(caught.value) and ": false" not in str(caught.value)
