"""A model's inputs as users have them: images, single arrays, and shapes in the usual spellings."""

import numpy as np
import pytest
from PIL import Image

from conformance.errors import BadInput
from conformance.inputs import arrays
from conformance.inputs.dataset import DataSet
from conformance.inputs.deployment import Deployment
from conformance.inputs.files import Reader
from conformance.precision import PRECISIONS

FP32 = PRECISIONS["fp32"]
CLASSIFIER = {"x": ("float32", (-1, 3, -1, -1))}
DETECTOR = {
    "scale_factor": ("float32", (-1, 2)),
    "image": ("float32", (-1, 3, -1, -1)),
    "im_shape": ("float32", (-1, 2)),
}
COLOUR = np.array([255, 51, 0])

CLASSES = """
PreProcess:
  transform_ops:
  - ResizeImage: {resize_short: 20}
  - CropImage: {size: 16}
  - NormalizeImage: {mean: [0.5, 0.4, 0.3], std: [0.5, 0.2, 0.1], scale: 1./255., order: ''}
  - ToCHWImage: null
Hpi:
  backend_configs:
    paddle_infer:
      trt_dynamic_shapes:
        x: [[1, 3, 16, 16], [1, 3, 16, 24], [8, 3, 4000, 4000]]
"""
DETECTION = """
Preprocess:
- {type: Resize, target_size: [20, 50], keep_ratio: true, interp: 2}
- {type: NormalizeImage, mean: [0, 0, 0], std: [1, 1, 1], is_scale: false, norm_type: none}
- {type: Permute}
- {type: PadStride, stride: 32}
"""


@pytest.fixture
def photo(tmp_path):
    Image.new("RGB", (80, 40), tuple(COLOUR)).save(path := tmp_path / "photo.png")
    return path


def feeds(path, declared, text=""):
    data = DataSet.scan([path], Reader(declared, Deployment("inference.yml", text.encode())))
    return data.point(str(path), FP32, declared).feeds


def test_a_detector_is_told_the_size_and_the_scale_of_its_image(photo):
    given = feeds(photo, DETECTOR, DETECTION)
    assert given["image"].shape == (1, 3, 32, 64) and np.allclose(given["image"][0, :, 19, 39], COLOUR, atol=1e-3)
    assert not given["image"][0, :, 20:].any() and not given["image"][0, :, :, 40:].any()
    assert (given["im_shape"].tolist(), given["scale_factor"].tolist()) == ([[20, 40]], [[0.5, 0.5]])


@pytest.mark.parametrize(
    ("declared", "shape"),
    [((-1, 3, -1, -1), (1, 3, 32, 64)), ((2, 1, 5, 7), (2, 1, 5, 7)), ((1, 9, 7, 3), (1, 9, 7, 3))],
)
def test_with_no_file_of_steps_an_image_takes_the_models_shape(photo, declared, shape):
    assert feeds(photo, {"x": ("float32", declared)})["x"].shape == shape


def test_an_image_is_the_same_with_alpha_a_palette_16_bits_or_a_rotation_tag(tmp_path):
    gray = np.random.RandomState(0).randint(0, 256, (32, 64), np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6  # the camera was turned
    Image.fromarray(gray).save(tmp_path / "plain.png")
    Image.fromarray(gray).convert("RGBA").save(tmp_path / "alpha.PNG")
    Image.fromarray(gray).convert("P").save(tmp_path / "palette.bmp")
    Image.fromarray(gray.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.fromarray(gray.astype(np.uint16)).save(tmp_path / "dim.png")
    Image.fromarray(np.rint(gray * (1023 / 255)).astype(np.uint16)).save(tmp_path / "ten_bits.png")
    Image.fromarray(gray / np.float32(255)).save(tmp_path / "floats.tiff")
    Image.fromarray(gray).save(tmp_path / "palette.gif")
    Image.fromarray(np.rot90(gray)).save(tmp_path / "turned.png", exif=exif)
    plain = feeds(tmp_path / "plain.png", CLASSIFIER)["x"]
    for path in tmp_path.iterdir():
        assert np.array_equal(feeds(path, CLASSIFIER)["x"], plain), path.name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("Preprocess: [{type: Mosaic}]", "inference.yml has the step Mosaic"),
        ("Preprocess: [{type: Resize}]", "Resize cannot use its settings.*target_size"),
        ("Preprocess: [{type: Resize, target_size: 99999}]", "the limit is"),
        ("Preprocess: {a: 1}", "must be a list of steps"),
        ("a: [", "inference.yml is not valid YAML"),
    ],
)
def test_a_bad_file_of_steps_is_named(photo, text, message):
    with pytest.raises(BadInput, match=message):
        feeds(photo, CLASSIFIER, text)


def test_a_damaged_image_and_a_model_that_takes_none_are_named(photo):
    with pytest.raises(BadInput, match="is an image, but the model's inputs are ids"):
        feeds(photo, {"ids": ("int64", (-1, -1))})
    photo.write_bytes(photo.read_bytes()[:60])
    with pytest.raises(BadInput, match=r"cannot read the image .*photo\.png"):
        feeds(photo, CLASSIFIER)


def test_an_array_needs_no_name_and_a_detector_no_description(tmp_path):
    image = np.random.RandomState(0).rand(2, 3, 4, 6).astype("float32")
    np.save(tmp_path / "a.npy", np.asfortranarray(image))
    np.savez(tmp_path / "b.npz", image)
    for path in tmp_path.iterdir():
        assert np.array_equal(feeds(path, CLASSIFIER)["x"], image)
        given = feeds(path, DETECTOR)
        assert (given["im_shape"].tolist(), given["scale_factor"].tolist()) == ([[4, 6]] * 2, [[1, 1]] * 2)
    with pytest.raises(BadInput, match="must name its input, since the model has several: x, y"):
        feeds(tmp_path / "a.npy", {**CLASSIFIER, "y": ("float32", (1,))})


def test_drawn_inputs_describe_the_image():
    points = arrays.drawn(DETECTOR, {"": [(1, 3, 32, 64), (1, 3, 64, 64), (3, 3, 64, 96)]}, FP32, 0)
    assert [point.feeds["im_shape"].tolist() for point in points] == [[[32, 64]], [[64, 64]], [[64, 96]] * 3]
    assert all((point.feeds["scale_factor"] == 1).all() for point in points)
    assert len(arrays.drawn(DETECTOR, {"image": [(1, 3, 32, 32)]}, FP32, 0)) == 1


def test_the_models_own_file_gives_the_default_shapes():
    usual = arrays.usual_shapes(CLASSIFIER, Deployment("inference.yml", CLASSES.encode()))
    assert usual == {"x": [(1, 3, 16, 16), (1, 3, 16, 24), (2, 3, 16, 24)]}
    assert arrays.usual_shapes(CLASSIFIER, Deployment("inference.yml", b"a: [")) == {}


@pytest.mark.parametrize("text", ["1,3,8,8", "x=[1, 3, 8, 8]", "x = (1,3,8,8)", "1X3X8X8", "x=1 3 8 8", "1*3*8*8"])
def test_a_shape_in_the_usual_spellings(text):
    assert arrays.parse_shape(text) == ("x" if "=" in text else "", [(1, 3, 8, 8)])
