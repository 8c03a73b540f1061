"""`conformance check` on a folder of a user's inputs."""

import dataclasses
import json
import shutil
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import yaml
from onnx import helper, numpy_helper
from PIL import Image
from small_models import save

from conformance.checks.registry import perform
from conformance.oracle import digests
from conformance.oracle.tasks import Task
from conformance.results import files
from conformance.run.models.preparing import PreparedModels
from conformance.run.session import Session
from conformance.run.settings import Settings
from conformance.targets.builtin import Builtin

paddle = pytest.importorskip("paddle", reason="not-run: Paddle is not installed")

STEPS = [{"ResizeImage": {"resize_short": 16}}, {"NormalizeImage": {"mean": [0, 0, 0], "std": [1, 1, 1]}}]
LABELS = ["<b>red</b>", "green", "blue"]
WEIGHT = 40 * np.eye(3, dtype=np.float32)


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """A model that names an image's strongest colour, and 30 dim images. Numbers 17 and 23 have a bright spot."""
    folder, random = tmp_path_factory.mktemp("data"), np.random.default_rng(0)
    layers = paddle.nn.AdaptiveAvgPool2D(1), paddle.nn.Flatten(), paddle.nn.Linear(3, 3, bias_attr=False)
    layers[2].weight.set_value(WEIGHT)
    spec = [paddle.static.InputSpec([None, 3, None, None], "float32", "x")]
    model = paddle.jit.to_static(paddle.nn.Sequential(*layers), input_spec=spec, full_graph=True)
    paddle.jit.save(model, str(folder / "colours/inference"))
    described = {"PreProcess": {"transform_ops": STEPS}, "PostProcess": {"Topk": {"label_list": LABELS}}}
    (folder / "colours/inference.yml").write_text(yaml.safe_dump(described))
    (folder / "photos/more").mkdir(parents=True)
    for number in range(30):
        pixels = random.integers(20, 100, (*[(16, 24), (24, 16), (16, 16)][number % 3], 3), np.uint8)
        pixels[..., number % 3] += 30
        if number in (17, 23):
            pixels[4:10, 4:10, 0] = 255 if number == 23 else 200
            pixels[:2, :2, 1] = 255 if number == 23 else 90
        Image.fromarray(pixels).save(folder / f"photos/{'more/' * (number > 25)}{number:02}.png")
    (folder / "photos/.DS_Store").write_bytes(b"\0")
    (folder / "photos/._00.png").write_bytes(b"\0")
    (folder / "photos/labels.txt").write_text("red")
    return folder


@pytest.fixture
def check(originals, cli, tmp_path):
    shutil.copytree(originals, tmp_path, dirs_exist_ok=True)

    def call(*words, model="colours"):
        status, text = cli("check", model, *words, "--checks=convert", "--results=out.jsonl")
        return status, text, next(iter(files.read(Path("out.jsonl")).results.values())) if status < 2 else None

    return call


def write_onnx(*first):
    """The nodes in `first` make what the model sees from `x`."""
    nodes = [
        *first,
        helper.make_node("ReduceMean", ["seen"], ["means"], axes=[2, 3], keepdims=0),
        helper.make_node("MatMul", ["means", "weight"], ["y"]),
    ]
    x = helper.make_tensor_value_info("x", 1, ["n", 3, "height", "width"])
    constants = {"weight": WEIGHT, "low": np.float32(0.75), "high": np.float32(0.8), "zero": np.float32(0)}
    weights = [numpy_helper.from_array(np.asarray(array), name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "colours", [x], [helper.make_tensor_value_info("y", 1, ["n", 3])], weights)
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), "mine.onnx")
    return "--onnx=mine.onnx"


def blind_spot():
    """Wrong only for pixels between 0.75 and 0.8, which only 17.png has. It has no extreme of shape or range."""
    node = helper.make_node
    return write_onnx(
        node("Greater", ["x", "low"], ["above"]),
        node("Less", ["x", "high"], ["below"]),
        node("And", ["above", "below"], ["between"]),
        node("Where", ["between", "zero", "x"], ["seen"]),
    )


def test_a_folder_passes_with_its_agreement_and_only_a_few_get_the_full_budget(check):
    status, text, result = check("--inputs=photos", "--dtype=fp16")
    assert status == 0 and "30 of 30 images give the same top class" in text and "3 other files" in text
    assert (result.agreement.inputs, result.agreement.task) == (30, "classification")
    assert 3 <= result.agreement.budgeted <= 10
    assert {"1x3x16x24", "1x3x24x16", "1x3x16x16", "2x3x16x16"} == set(result.inputs[0].shapes)
    assert result.inputs[0].high == 1 and 0 < result.error_l2 < 0.002
    page = Path("out.html").read_text()
    assert page.count("data:image/jpeg;base64,") == 8 and "<b>red</b>" not in page


def test_a_fault_that_touches_one_input_fails_and_names_it(check):
    status, text, result = check("--inputs=photos", blind_spot())
    assert (status, result.symptom) == (1, "mismatch") and "the error of photos/17.png\n" in text
    assert [each.is_explained for each in result.agreement.worst] == [False, True, True, True]
    assert check("--inputs=photos/2*.png", "--onnx=mine.onnx")[0] == 0


def test_a_fault_that_mixes_the_samples_of_a_batch_fails(check):
    node = helper.make_node
    mixing = write_onnx(node("ReduceMin", ["x"], ["least"], axes=[0]), node("Mean", ["x", "least"], ["seen"]))
    status, _, result = check("--inputs=photos", mixing)
    assert status == 1 and "photos/00.png and photos/01.png in one batch" in result.reason


def test_a_bundle_holds_the_files_and_finds_a_fault_in_an_input_with_no_budget(check):
    assert check("--inputs=photos", "--write-bundle=colours.zip")[0] == 0
    assert zipfile.ZipFile("colours.zip").getinfo("inputs/colours").file_size < 30 * 16 * 24 * 3 * 2
    shutil.rmtree("photos")
    status, text, _ = check("--export=out", model="colours.zip")
    assert json.loads(Path("out/deploy.json").read_text())["preprocessing"]["steps"][0]["step"] == "ResizeImage"
    assert status == 0 and "30 of 30 images give the same top class" in text
    status, text, result = check(blind_spot(), "--dtype=fp32", model="colours.zip")
    assert (status, result.symptom) == (1, "mismatch") and "photos/17.png" in result.reason


def test_the_limit_on_the_error_leaves_out_as_many_inputs_as_may_disagree(check):
    words = "--inputs=photos", "--dtype=fp16"
    usual, of_all = (check(*words, *more)[2].error_l2 for more in ([], ["--min-agreement=1"]))
    limit = f"--max-error={(usual + of_all) / 2}"
    assert check(*words, limit)[0] == 0
    assert "over the best 30 of 30 inputs" in check(*words, limit, "--min-agreement=1")[1]


def test_a_file_that_cannot_be_read_is_named_and_the_others_are_checked(check):
    Path("photos/05.png").write_bytes(Path("photos/05.png").read_bytes()[:200])
    Path("photos/06.png").write_text("not an image")
    status, text, _ = check("--inputs=photos", "--export=out")
    assert status == 1 and "Inconclusive" in text and "28 of 28 images" in text
    assert "mend or remove those files" in text and not Path("out/model.onnx").exists()
    assert "cannot read the image photos/05.png" in text and "cannot read the image photos/06.png" in text


def test_a_file_that_cannot_be_read_is_refused_if_no_check_compares_outputs(check, cli):
    Path("photos/06.png").write_text("not an image")
    status, text = cli("check", "colours", "--inputs=photos", "--checks=build")
    assert status == 2 and "cannot read the image photos/06.png" in text


def test_near_ties_that_flip_fail_only_below_the_least_agreement(check):
    Path("ties").mkdir()
    for number in range(20):  # fp16 cannot tell the two means apart, and then takes the first
        x = np.full((1, 3, 2, 2), 0.25 + number / 64, np.float32)
        x[0, 2], x[0, 1, 0, 0] = (
            0.01 * number,
            np.nextafter(np.float16(x[0, 1, 0, 0]), np.float16(9 if number < 4 else 0)),
        )
        np.save(f"ties/{number:02}.npy", x)
    status, text, result = check("--inputs=ties", "--dtype=fp16")
    assert (status, result.symptom) == (1, "inaccurate") and "--min-agreement" in result.reason
    assert "16 of 20 inputs give the same top class; 4 at a near-tie" in text
    assert result.agreement.worst[0].answers == ["green", "<b>red</b>"]
    assert check("--inputs=ties", "--dtype=fp16", "--min-agreement=0.8")[0] == 0


def test_inputs_combine_with_shape(check):
    status, text, _ = check("--inputs=photos", "--shape=1x3x8x8:1x3x16x16:4x3x32x32")
    assert status == 0 and "4x3x32x32" in text and "1x3x8x8" in text
    status, text, _ = check("--inputs=photos", "--shape=1x3x8x8:1x3x16x16:4x3x20x32")
    assert status == 2 and "photos/01.png gives x=1x3x24x16, which is outside --shape" in text


def test_preprocessing_from_elsewhere_or_assumed(check):
    Path("colours/inference.yml").rename("steps.yml")
    assert "normalized as RGB for ImageNet" in check("--inputs=photos/00.png")[1]
    assert "ImageNet" not in (text := check("--inputs=photos/00.png", "--preprocess=steps.yml")[1]) and "x16x24" in text
    Path("own.py").write_text(
        "import numpy, PIL.Image\ndef preprocess(path):\n"
        "    return {'x': numpy.asarray(PIL.Image.open(path))[:5, :7].transpose(2, 0, 1)[None] / 255}"
    )
    status, text, _ = check("--inputs=photos", "--preprocess=own.py", "--write-bundle=own.zip")
    assert status == 0 and "x=1x3x5x7" in text
    Path("own.py").unlink()
    assert "30 of 30" in check(model="own.zip")[1]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--inputs=colours"], "colours has no image, .npy or .npz file among its"),
        (["--inputs=photos/*.jpg"], "has no image"),
        (["--inputs=photos", "--task=segmentation"], "--task segmentation does not fit any output"),
        (["--inputs=photos", "--preprocess=photos/labels.txt"], "lists no steps"),
        (["--inputs=photos", "--preprocess=missing.py"], "missing.py cannot be loaded"),
        (["--task=text"], "need files of inputs"),
        (["--inputs=photos", "--report=photos/00.png"], "photos/00.png"),
    ],
)
def test_a_mistake_is_named(check, words, message):
    status, text, _ = check(*words)
    assert status == 2 and message in text


@dataclasses.dataclass
class OnCpu:
    run: object
    device_bytes = 0
    kernel_dtypes = frozenset()


class Scripted(Builtin):
    """Its engine is its graph, and is wrong for one input."""

    def obstacles(self, machine):
        return None, None

    def load_with(self, saved, kernels):
        run = self.opened(saved)
        return OnCpu(lambda feeds: run({"x": np.where(abs(feeds["x"] - 0.78) < 0.02, 0, feeds["x"])}))

    def build(self, converted, source):
        return dataclasses.replace(super().build(converted, source), saved=converted)

    def compiled(self, loaded):
        return {}


def test_where_there_is_a_gpu_it_gets_all_inputs_and_convert_only_a_few(originals, tmp_path):
    selection = PreparedModels(Settings.of_models([originals / "colours"], inputs=[originals / "photos"]))
    session = Session(selection, tmp_path)
    try:
        run = session.case_run(dataclasses.replace(selection.jobs[0], target=Scripted(selection.folders)))
        converted, accuracy = perform(run, "convert"), perform(run, "accuracy")
    finally:
        session.close()
    assert (converted.outcome, converted.agreement) == ("passed", None)
    assert (accuracy.symptom, accuracy.agreement.inputs) == ("mismatch", 30) and "17.png" in accuracy.reason


def match(task, paddles, own):
    return task.match(task.read([np.array(paddles)]), task.read([np.array(own)]))


def test_text_is_compared_after_decoding():
    task = Task("text", labels=["", *"abc"])
    assert match(task, [[1, 1, 0, 2, 0, 3]], [[0, 1, 2, 2, 3, 3]]).is_same
    assert match(task, [[1, 0, 1, 2, 3, 0]], [[1, 1, 1, 2, 2, 2]])[:3] == (2, False, 4)
    assert task.show(task.read([np.eye(4)[None, [1, 0, 1, 3]]])) == '"aac"'


def test_boxes_are_matched_by_overlap_and_class():
    task, cat, faint = Task("detection"), [1, 0.9, 10, 10, 50, 50], [2, 0.1, 60, 60, 80, 80]
    assert match(task, [cat, faint], [faint, [1, 0.45, 11, 10, 50, 52]]).is_same
    other_class = match(task, [cat, faint], [[3, 0.89, *cat[2:]], faint])
    assert not (other_class.is_same or other_class.is_beyond_ties)
    assert match(task, [cat, faint], [[1, 0.9, 40, 40, 80, 80], faint]).is_beyond_ties
    assert match(task, [cat, faint], [faint]).is_beyond_ties
    assert match(task, np.zeros((0, 6)), np.zeros((0, 6))).is_same and not match(task, [cat], np.zeros((0, 6))).is_same


def test_an_embedding_is_only_a_guess_unless_it_is_asked_for(check):
    save("pooled/model", lambda x: x.mean([2, 3]), (None, 3, 16, 16))
    assert "pass --task classification" in check("--inputs=photos", model="pooled")[1]
    assert "pass --task" not in check("--inputs=photos", "--task=embedding", model="pooled")[1]


def test_masks_and_embeddings():
    page = np.zeros((1, 1, 100, 100))
    page[..., 10:30, :] = 0.4
    assert match(Task("segmentation", threshold=0.3), page, np.roll(page, 1, 2)).distance == pytest.approx(2 / 21)
    assert not match(Task("segmentation", threshold=0.3), page, np.roll(page, 5, 2)).is_same
    assert match(Task("embedding"), [[3.0, 4]], [[6.0, 8]]).is_same
    assert match(Task("embedding"), [[3.0, 4]], [[4.0, 3]]).distance == pytest.approx(0.04)


@pytest.mark.parametrize("wrong", [slice(None), slice(5000, 5001), slice(0, None, 997)])
def test_a_digest_gives_the_error_of_a_whole_output(wrong):
    exact = np.random.default_rng(0).normal(size=100_000)
    (off := exact.copy())[wrong] += 0.5
    [found] = digests.errors(*(digests.digest([each], Task("none")) for each in (exact, off)), "")
    assert found.error == pytest.approx(np.sqrt(np.mean((off - exact) ** 2)), rel=0.15)
    off[7] = np.nan
    assert digests.errors(*(digests.digest([each], Task("none")) for each in (exact, off)), "")[0].error == np.inf
