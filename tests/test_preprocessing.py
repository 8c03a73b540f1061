"""Each step of preprocessing gives the array that Paddle's own toolkits give."""

from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import yaml
from PIL import Image, ImageDraw

from conformance.inputs import images, steps
from conformance.inputs.deployment import Deployment
from tests import toolkits

BGR = "DecodeImage", {"img_mode": "BGR", "channel_first": False}
NORMALIZE = "NormalizeImage", {"scale": 1 / 255, "order": "hwc"}
OWN = {"mean": [0.1, 0.2, 0.3], "std": [0.4, 0.5, 0.6]}
PADDLEX = {
    "image_classification": [
        [("ResizeImage", {"resize_short": 64}), ("CropImage", {"size": [56, 48]}), ("NormalizeImage", {})],
        [("ResizeImage", {"size": [40, 72], "interpolation": "bicubic"}), ("NormalizeImage", OWN)],
        [("ResizeImage", {"size": 50, "interpolation": "bicubic", "backend": "pil"})],
    ],
    "text_detection": [
        [BGR, ("DetResizeForTest", {}), NORMALIZE],
        [("DetResizeForTest", {"resize_long": 320})],
        [("DetResizeForTest", {"limit_side_len": 200, "limit_type": "resize_long"})],
        [("DetResizeForTest", {"limit_side_len": 1100, "limit_type": "min"})],
        [("DetResizeForTest", {"image_shape": [96, 64]})],
        [("DetResizeForTest", {"image_shape": [96, 64], "keep_ratio": True})],
    ],
    "text_recognition": [[BGR, ("RecResizeImg", {"image_shape": [3, 48, 320]})]],
    "semantic_segmentation": [
        [("Resize", {"target_size": [200, 90]}), ("Normalize", {})],
        [("Resize", {"target_size": [70, 40], "keep_ratio": False, "size_divisor": 16}), ("Normalize", OWN)],
    ],
    "object_detection": [
        [("Resize", {"target_size": [80, 48]}), ("NormalizeImage", {"norm_type": "none"})],
        [("Resize", {"target_size": [80, 48], "keep_ratio": True, "interp": 1}), ("Pad", {"size": [80, 96]})],
        [
            ("Resize", {"target_size": [50, 90], "keep_ratio": True, "interp": 3}),
            ("NormalizeImage", {"is_scale": False, **OWN}),
            ("Permute", {}),
            ("PadStride", {"stride": 32}),
        ],
        [("WarpAffine", {})],
        [("WarpAffine", {"keep_res": False, "input_h": 64, "input_w": 96})],
    ],
    "keypoint_detection": [
        [("TopDownEvalAffine", {"trainsize": [48, 64]})],
        [("TopDownEvalAffine", {"trainsize": [48, 64], "use_udp": True})],
    ],
    "table_structure_recognition": [
        [BGR, ("ResizeTableImage", {"max_len": 96}), NORMALIZE, ("PaddingTableImage", {"size": [96, 96]})]
    ],
    "formula_recognition": [
        [
            ("UniMERNetImgDecode", {"input_size": [72, 150]}),
            ("UniMERNetTestTransform", {}),
            ("UniMERNetImageFormat", {}),
        ],
        [
            ("MinMaxResize", {"min_dimensions": [32, 32], "max_dimensions": [672, 192]}),
            ("LatexTestTransform", {}),
            ("NormalizeImage", {"mean": [0.79] * 3, "std": [0.17] * 3, "order": "hwc"}),
            ("LatexImageFormat", {}),
        ],
    ],
}
PADDLESEG = [
    [("ResizeByLong", {"long_size": 75}), ("Padding", {"target_size": [90, 80]})],
    [("LimitLong", {"max_long": 500, "min_long": 100})],
    [("ResizeByShort", {"short_size": 60, "max_size": 700})],
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    return toolkits.install(tmp_path_factory.mktemp("toolkits"))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for height, width in (480, 640), (301, 203), (48, 1000), (22, 30):
        image = Image.fromarray(random.integers(215, 256, (height, width, 3), np.uint8))
        for corners in np.sort(random.uniform(0.1, 0.9, (5, 2, 2)), 1) * (width, height):
            ImageDraw.Draw(image).ellipse(corners.ravel().tolist(), tuple(random.integers(0, 120, 3)))
        image.save(folder / f"{height}.{'png' if height % 2 else 'jpg'}")
    return sorted(folder.iterdir())


def ours(path, kind, listed, model_name="other", declared=(3, -1, -1)):
    typed, named = [{"type": name, **given} for name, given in listed], [{name: given} for name, given in listed]
    if kind.endswith("segmentation"):
        document = {"Deploy": {"transforms": typed}}
    elif kind in ("object_detection", "keypoint_detection"):
        document = {"Preprocess": typed}
    else:
        document = {"PreProcess": {"transform_ops": named}}
    text = yaml.safe_dump({"Global": {"model_name": model_name}, **document})
    return images.prepare(path, path.name, Deployment("inference.yml", text.encode()), declared)


def rgb(path):
    return np.ascontiguousarray(cv2.imread(str(path))[..., ::-1])


def assert_same(picture, theirs, what):
    theirs = theirs[0] if theirs.ndim == 4 else theirs
    theirs = theirs if theirs.shape[2] in (1, 3) else theirs.transpose(1, 2, 0)
    assert picture.pixels.shape == theirs.shape, what
    assert np.abs(picture.pixels.astype(float) - theirs).max() <= 2e-6 * max(np.abs(theirs).max(), 1), what


def test_against_paddlex(site, files):
    for kind, pipelines in PADDLEX.items():
        for listed in pipelines:
            for path in files:
                for model in ("other", "PP-OCRv5_mobile_det")[: 1 + (kind == "text_detection")]:
                    picture, theirs = (
                        ours(path, kind, listed, model),
                        toolkits.paddlex(site, kind, listed, rgb(path), model),
                    )
                    assert_same(
                        picture, theirs["img"] if isinstance(theirs, dict) else theirs, (listed, path.name, model)
                    )
                    if kind == "object_detection":
                        assert picture.resized_to == tuple(theirs["img_size"][::-1])
                        assert np.allclose(picture.scale, theirs.get("scale_factors", [1, 1])[::-1])


def test_against_the_toolkits_that_have_more_steps(site, files):
    functional = SimpleNamespace(**toolkits.load(site / "paddleseg/transforms/functional.py"))
    of_seg = toolkits.load(site / "paddleseg/transforms/transforms.py", functional=functional)
    of_det = toolkits.load(site / "ppdet/data/transform/mot_operators.py", BaseOperator=object, Integral=int)
    of_ocr = toolkits.load(site / "paddleocr/ppocr/data/imaug/rec_img_aug.py")
    for path in files:
        for listed in PADDLESEG:
            data = {"img": rgb(path), "trans_info": [], "gt_fields": []}
            for name, settings in listed:
                data = of_seg[name](**settings)(data)
            assert_same(ours(path, "segmentation", listed), data["img"], (listed, path.name))
        boxed, ratio, *_ = of_det["LetterBoxResize"]([64, 96]).apply_image(rgb(path), 64, 96)
        picture = ours(path, "object_detection", [("LetterBoxResize", {"target_size": [64, 96]})])
        assert_same(picture, boxed, path.name)
        assert picture.scale == (ratio, ratio)
        line = of_ocr["ClsResizeImg"]([3, 48, 192])({"image": rgb(path)})["image"]
        assert_same(ours(path, "text", [("ClsResizeImg", {"image_shape": [3, 48, 192]})]), line, path.name)


def test_every_step_is_compared():
    listed = [*(each for pipelines in PADDLEX.values() for each in pipelines), *PADDLESEG]
    assert {name for each in listed for name, _ in each} | {"LetterBoxResize", "ClsResizeImg"} > set(steps._STEPS)


def test_uvdoc_lists_no_steps_and_takes_bgr_over_255(files):
    picture = images.prepare(files[0], "", Deployment("inference.yml", b"Global: {model_name: UVDoc}"), (3, -1, -1))
    assert np.allclose(picture.pixels, cv2.imread(str(files[0])) / 255)


def test_a_long_line_is_squeezed_if_the_model_takes_only_one_width(files):
    listed = [("RecResizeImg", {"image_shape": [3, 48, 320]})]
    assert [ours(files[2], "text", listed, declared=(3, 48, width)).size for width in (-1, 320)] == [
        (48, 1000),
        (48, 320),
    ]
