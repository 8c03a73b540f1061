"""The steps of preprocessing that a model's file can name. Each gives the array that PaddleX gives for it.

A step that PaddleX lacks follows the toolkit that has it. tests/test_preprocessing.py compares them all.
"""

import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import cv2
import numpy as np
from PIL import Image

from conformance.errors import BadInput, FatalError
from conformance.inputs.deployment import Deployment
from conformance.inputs.picture import Picture, rounded_up
from conformance.precision import Array, Shape

Settings = dict[str, Any]

_IMAGENET = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
_LONGEST_ASSUMED_SIDE = 2048
_LONGEST_TEXT_LINE = 3200
_LABELS_AND_LAYOUT = ("KeepKeys", "LabelEncode", "BoxEncode", "Permute", "ToCHWImage")
"""These steps change no pixel. The model's own input says where its channels are."""


def apply(picture: Picture, deployment: Deployment, declared: Shape, image: str) -> None:
    """Run the file's steps, or those that are assumed without one. `image` names the picture in messages."""
    if deployment.steps is None:
        _assumed(picture, declared)
    for name, settings in deployment.steps or ():
        if name not in _STEPS and not name.endswith(_LABELS_AND_LAYOUT):
            known = f"only these are known: {', '.join(_STEPS)}"
            raise FatalError(f"{deployment.name} has the step {name}, and {known}. Pass --preprocess FILE.py")
        try:
            _STEPS.get(name, lambda *_: None)(picture, {**settings, "file": deployment, "declared": declared})
        except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError, cv2.error) as error:
            raise BadInput(f"{deployment.name}: {name} cannot use its settings on {image} ({error!r})") from None


def makes_gray(deployment: Deployment) -> bool:
    return any(name.endswith("ImageFormat") for name, _ in deployment.steps or ())


def _assumed(picture: Picture, declared: Shape) -> None:
    """Resize to the model's size, or to multiples of 32 where it takes any, and normalize as for ImageNet."""
    factor = min(_LONGEST_ASSUMED_SIDE / max(picture.size), 1)
    pairs = zip(declared[1:], picture.size, strict=True)
    height, width = (wanted if wanted > 0 else max(round(own * factor / 32), 1) * 32 for wanted, own in pairs)
    picture.resize(height, width)
    picture.normalize(*((0.5, 0.5) if declared[0] == 1 else _IMAGENET))


def _pair(given: Any) -> Sequence[int]:
    return [given, given] if isinstance(given, int) else given


def _resize(picture: Picture, given: Settings) -> None:
    """A detector's size gives the height first. A segmenter's gives the width first, and by default keeps the ratio."""
    size, for_segments = _pair(given.get("target_size", -1)), given["file"].toolkit == "segmentation"
    if for_segments and list(size) == [-1, -1]:
        return
    height, width = _pair(given["target_size"])[:: -1 if for_segments else 1]
    method, multiple = given.get("interp", 1 if for_segments else 2), given.get("size_divisor", 32 * for_segments)
    if given.get("keep_ratio", for_segments):
        picture.rescale(min(min(size) / min(picture.size), max(size) / max(picture.size)), method, multiple=multiple)
    else:
        picture.resize(rounded_up(height, multiple), rounded_up(width, multiple), method)


def _resize_for_classes(picture: Picture, given: Settings) -> None:
    how = given.get("interpolation") or "linear", given.get("backend", "cv2")
    if given.get("resize_short"):
        picture.rescale(given["resize_short"] / min(picture.size), *how)
    else:
        width, height = _pair(given["size"])
        picture.resize(height, width, *how)


def _resize_by_short(picture: Picture, given: Settings) -> None:
    short, long = sorted(picture.size)
    picture.rescale(min(given["short_size"], int(given.get("max_size", 1e10) / long * short)) / short)


def _limit_long(picture: Picture, given: Settings) -> None:
    long = max(picture.size)
    picture.rescale(max(min(long, given.get("max_long") or long), given.get("min_long") or 0) / long)


def _crop(picture: Picture, given: Settings) -> None:
    (width, height), (rows, columns) = _pair(given.get("size", 224)), picture.size
    if height > rows or width > columns:
        raise ValueError(f"the image is only {rows}x{columns}")
    top, left = (rows - height) // 2, (columns - width) // 2
    picture.pixels, picture.resized_to = picture.pixels[top : top + height, left : left + width], (height, width)


def _normalize_image(picture: Picture, given: Settings) -> None:
    scale = given.get("scale") or (1 / 255 if given.get("is_scale", True) else 1)
    if isinstance(scale, str):  # such as "1./255."
        numerator, _, denominator = scale.partition("/")
        scale = float(numerator) / float(denominator or 1)
    if given.get("norm_type") in (None, "none", "mean_std"):  # PaddleX takes `none` for `mean_std`
        picture.normalize(given.get("mean", _IMAGENET[0]), given.get("std", _IMAGENET[1]), scale)
    else:
        picture.normalize(0, 1, scale)


def _decode(picture: Picture, given: Settings) -> None:
    if given.get("img_mode") == "BGR" or given.get("to_rgb") is False:
        picture.swap_colours()


def _pad(picture: Picture, given: Settings) -> None:
    height, width = _pair(given["size"])
    picture.pad(height, width, given.get("fill_value", 127.5), dtype=np.float32)


def _pad_for_segments(picture: Picture, given: Settings) -> None:
    width, height = _pair(given["target_size"])
    picture.pad(height, width, given.get("im_padding_value", 127.5))


def _pad_table(picture: Picture, given: Settings) -> None:
    side = given.get("size", [488])[0]
    picture.pad(side, side, given.get("pad_value", 0))


def _pad_to_stride(picture: Picture, given: Settings) -> None:
    height, width = (rounded_up(extent, max(given.get("stride", 32), 0)) for extent in picture.size)
    picture.pad(height, width)


def _letterbox(picture: Picture, given: Settings) -> None:
    height, width = given["target_size"]
    factor = min(height / picture.size[0], width / picture.size[1])
    picture.rescale(factor, "area")
    corner = round((height - picture.size[0]) / 2 - 0.1), round((width - picture.size[1]) / 2 - 0.1)
    picture.pad(height, width, 127.5, corner)
    picture.scale = factor, factor


def _warp(picture: Picture, given: Settings) -> None:
    picture.swap_colours()
    rows, columns = picture.size
    if given.get("keep_res", True):
        height, width = (rows | 31) + 1, (columns | 31) + 1
        picture.zoom(height, width, (rows // 2, columns // 2), width)
    else:
        picture.zoom(given.get("input_h", 512), given.get("input_w", 512), (rows / 2, columns / 2), max(rows, columns))


def _warp_for_keypoints(picture: Picture, given: Settings) -> None:
    (width, height), (rows, columns) = given["trainsize"], picture.size
    if given.get("use_udp"):
        picture.warp(height, width, np.array([[(width - 1) / columns, 0, 0], [0, (height - 1) / rows, 0]], np.float32))
    else:
        picture.zoom(height, width, (rows / 2, columns / 2), columns)


def _resize_for_text_detection(picture: Picture, given: Settings) -> None:
    if sum(picture.size) < 64:
        picture.pad(max(picture.size[0], 32), max(picture.size[1], 32))
    rows, columns = picture.size
    if "image_shape" in given:
        height, width = given["image_shape"][-2:]
        picture.resize(height, rounded_up(columns * height / rows, 32) if given.get("keep_ratio") else width)
        return
    # PaddleX limits the long side for the PP-OCR detectors, and the short one for others, such as those of seals.
    is_usual = re.fullmatch(r"PP-OCRv\d+_[a-z]+_det|", given["file"].model_name)
    side, limit = (960, "max") if is_usual else (736, "min")
    side, limit = given.get("limit_side_len") or given.get("resize_long", side), given.get("limit_type") or limit
    long, short = side / max(rows, columns), side / min(rows, columns)
    factor = {"max": min(long, 1), "min": max(short, 1), "resize_long": long}[limit]
    size = [int(extent * factor) for extent in picture.size]
    factor = min(given.get("max_side_limit", 4000) / max(size), 1)
    height, width = (max(round(int(extent * factor) / 32), 1) * 32 for extent in size)
    picture.resize(height, width)


def _resize_for_text_reading(picture: Picture, given: Settings, can_widen: bool = True) -> None:
    """A long line keeps its width, if the model takes any."""
    (height, width), ratio = given["image_shape"][-2:], picture.size[1] / picture.size[0]
    if can_widen and given["declared"][2] < 0:
        width = min(int(height * max(width / height, ratio)), _LONGEST_TEXT_LINE)
    picture.resize(height, min(math.ceil(height * ratio), width))
    picture.normalize(0.5, 0.5)
    picture.pad(height, width)


def _ink(is_ink: Array) -> tuple[slice, slice]:
    """Return the rows and columns that a formula takes up."""
    rows, columns = np.flatnonzero(is_ink.any(1)), np.flatnonzero(is_ink.any(0))
    return slice(rows[0], rows[-1] + 1), slice(columns[0], columns[-1] + 1)


def _stretched(pixels: Array) -> Array | None:
    """Return the gray levels with the darkest at 0 and the lightest at 255, or None for a flat image."""
    gray = np.asarray(Image.fromarray(pixels).convert("L"))
    return (gray - gray.min()) / np.ptp(gray) * 255 if np.ptp(gray) else None


def _fit_formula(picture: Picture, given: Settings) -> None:
    height, width = given["input_size"]
    if (gray := _stretched(picture.pixels)) is not None:
        picture.pixels = picture.pixels[_ink(gray < 200)]
    side, short = min(height, width), min(picture.size)
    rows, columns = (side if extent == short else int(side * extent / short) for extent in picture.size)
    picture.resize(rows, columns, "bilinear", "pil")
    image = Image.fromarray(picture.pixels)
    image.thumbnail((width, height))
    picture.pixels = np.asarray(image)
    picture.pad(height, width, 0, ((height - image.height) // 2, (width - image.width) // 2))


def _bound_formula(picture: Picture, given: Settings) -> None:
    least, most = np.array(given["min_dimensions"][::-1]), np.array(given["max_dimensions"][::-1])
    if (least <= picture.size).all() and (most >= picture.size).all():
        return
    if (gray := _stretched(picture.pixels)) is None:
        raise ValueError("the image is flat")
    is_ink, gray = (gray < 128, gray) if gray.mean() > 128 else (gray > 128, 255 - gray)
    picture.pixels = gray[_ink(is_ink)].astype(np.float32).astype(np.uint8)[..., None]
    picture.pad(rounded_up(picture.size[0], 32), rounded_up(picture.size[1], 32), 255)
    if (excess := (picture.size / most).max()) > 1:
        picture.resize(picture.size[0] // excess, picture.size[1] // excess, "bilinear", "pil")
    picture.pad(max(picture.size[0], least[0]), max(picture.size[1], least[1]), 255)
    picture.pixels = np.dstack([picture.pixels] * 3)


def _normalize_formula(picture: Picture, given: Settings) -> None:
    picture.normalize(0.7931, 0.1738)
    picture.to_gray()


def _one_channel(picture: Picture, multiple: int) -> None:
    picture.pixels = picture.pixels[..., :1]
    picture.pad(rounded_up(picture.size[0], multiple), rounded_up(picture.size[1], multiple), 1)


_STEPS: dict[str, Callable[[Picture, Settings], None]] = {
    "ClsResizeImg": lambda picture, given: _resize_for_text_reading(picture, given, can_widen=False),
    "CropImage": _crop,
    "DecodeImage": _decode,
    "DetResizeForTest": _resize_for_text_detection,
    "LatexImageFormat": lambda picture, given: _one_channel(picture, 16),
    "LatexTestTransform": lambda picture, given: picture.to_gray(),
    "LetterBoxResize": _letterbox,
    "LimitLong": _limit_long,
    "MinMaxResize": _bound_formula,
    "Normalize": lambda picture, given: picture.normalize(given.get("mean", 0.5), given.get("std", 0.5)),
    "NormalizeImage": _normalize_image,
    "Pad": _pad,
    "Padding": _pad_for_segments,
    "PaddingTableImage": _pad_table,
    "PadStride": _pad_to_stride,
    "RecResizeImg": _resize_for_text_reading,
    "Resize": _resize,
    "ResizeByLong": lambda picture, given: picture.rescale(given["long_size"] / max(picture.size)),
    "ResizeByShort": _resize_by_short,
    "ResizeImage": _resize_for_classes,
    "ResizeTableImage": lambda picture, given: picture.rescale(given.get("max_len", 488) / max(picture.size)),
    "TopDownEvalAffine": _warp_for_keypoints,
    "UniMERNetImageFormat": lambda picture, given: _one_channel(picture, 32),
    "UniMERNetImgDecode": _fit_formula,
    "UniMERNetTestTransform": _normalize_formula,
    "WarpAffine": _warp,
}
