"""Turns an image file into a model's inputs, by the steps of preprocessing that Paddle's toolkits use."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from conformance.errors import BadInput
from conformance.inputs.deployment import Deployment, Step
from conformance.precision import Array, Shape
from conformance.system import limits

_IMAGENET = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
_FILTERS = {0: Image.Resampling.NEAREST, 2: Image.Resampling.BICUBIC, 3: Image.Resampling.BOX}
"""By OpenCV's numbers, which the files use. Any other filter is bilinear."""


@dataclass
class Picture:
    pixels: Array
    """Floats, with the axes row, column and channel."""
    resized_to: tuple[int, int]
    """The height and width before any padding."""
    scale: tuple[float, float] = (1.0, 1.0)

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[0], self.pixels.shape[1]

    def resize(self, height: float, width: float, code: object = None) -> None:
        size = max(round(height), 1), max(round(width), 1)
        limits.check_tensor("the resized image", (*size, 3))
        resampling = _FILTERS.get(code if isinstance(code, int) else -1, Image.Resampling.BILINEAR)
        planes = [Image.fromarray(plane).resize(size[::-1], resampling) for plane in self.pixels.transpose(2, 0, 1)]
        self.scale = self.scale[0] * size[0] / self.size[0], self.scale[1] * size[1] / self.size[1]
        self.pixels, self.resized_to = np.stack([np.asarray(plane) for plane in planes], -1), size

    def rescale(self, factor: float, code: object = None) -> None:
        self.resize(self.size[0] * factor, self.size[1] * factor, code)

    def pad(self, height: int, width: int, value: Any = 0, centred: bool = False) -> None:
        limits.check_tensor("the padded image", (height, width, 3))
        (rows, columns), canvas = self.size, np.full((height, width, self.pixels.shape[2]), value, np.float32)
        top, left = ((height - rows) // 2, (width - columns) // 2) if centred else (0, 0)
        canvas[top : top + rows, left : left + columns] = self.pixels
        self.pixels = canvas


def prepare(path: Path, deployment: Deployment, declared: Shape) -> Picture:
    """Read the image and preprocess it. `declared` is the model's channels, height and width, with -1 for any."""
    picture = _read(path, gray=declared[0] == 1)
    for name, settings in deployment.steps or _default_steps(picture, declared):
        if name not in _STEPS and not name.endswith(_LABELS_AND_LAYOUT):
            known = ", ".join(_STEPS)
            raise BadInput(f"{deployment.name} has the step {name}, and only these are known: {known}. Pass an .npz")
        try:
            if name in _STEPS:
                _STEPS[name](picture, settings)
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise BadInput(f"{deployment.name}: {name} cannot use its settings ({error!r})") from None
    return picture


def _read(path: Path, gray: bool) -> Picture:
    try:
        with Image.open(path) as file:
            limits.check_tensor(str(path), (file.height, file.width, 3))
            image = ImageOps.exif_transpose(file)
            if image.mode.startswith("I"):  # 16 bits, which Pillow would clip to 8
                image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
            pixels = np.atleast_3d(np.asarray(image.convert("L" if gray else "RGB"), np.float32))
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise BadInput(f"cannot read the image {path}: {getattr(error, 'strerror', None) or error}") from None
    return Picture(pixels, (pixels.shape[0], pixels.shape[1]))


def _default_steps(picture: Picture, declared: Shape) -> list[Step]:
    """Resize to the model's size, or to multiples of 32 where it takes any, and normalize as for ImageNet."""
    pairs = zip(declared[1:], picture.size, strict=True)
    size = [wanted if wanted > 0 else max(round(own / 32), 1) * 32 for wanted, own in pairs]
    return [
        ("Resize", {"target_size": size, "keep_ratio": False}),
        ("Normalize", _IMAGENET if declared[0] != 1 else {}),
    ]


def _pair(given: Any) -> Sequence[int]:
    return [given, given] if isinstance(given, int) else given


def _resize(picture: Picture, settings: dict[str, Any]) -> None:
    """PaddleDetection's step gives a height and a width, and has `keep_ratio`. PaddleSeg's has the width first."""
    size = _pair(settings["target_size"])
    if settings.get("keep_ratio"):
        picture.rescale(min(min(size) / min(picture.size), max(size) / max(picture.size)), settings.get("interp"))
    else:
        height, width = size if "keep_ratio" in settings else reversed(size)
        picture.resize(height, width, settings.get("interp"))


def _resize_for_classes(picture: Picture, settings: dict[str, Any]) -> None:
    code = 2 if settings.get("interpolation") == "bicubic" else None
    if settings.get("resize_short"):
        picture.rescale(settings["resize_short"] / min(picture.size), code)
    else:
        width, height = _pair(settings["size"])
        picture.resize(height, width, code)


def _crop(picture: Picture, settings: dict[str, Any]) -> None:
    (width, height), (rows, columns) = _pair(settings["size"]), picture.size
    if height > rows or width > columns:
        raise ValueError(f"the image is only {rows}x{columns}")
    top, left = (rows - height) // 2, (columns - width) // 2
    picture.pixels, picture.resized_to = picture.pixels[top : top + height, left : left + width], (height, width)


def _normalize(picture: Picture, settings: dict[str, Any]) -> None:
    scale = settings.get("scale") or (1 / 255 if settings.get("is_scale", True) else 1)
    if isinstance(scale, str):  # such as "1./255."
        numerator, _, denominator = scale.partition("/")
        scale = float(numerator) / float(denominator or 1)
    picture.pixels = picture.pixels * np.float32(scale)
    if settings.get("norm_type", "mean_std") == "mean_std":
        mean, deviation = (np.array(settings.get(name, 0.5), np.float32) for name in ("mean", "std"))
        picture.pixels = (picture.pixels - mean) / deviation


def _decode(picture: Picture, settings: dict[str, Any]) -> None:
    if settings.get("img_mode") == "BGR" or settings.get("to_rgb") is False:
        picture.pixels = picture.pixels[..., ::-1]


def _pad_to_stride(picture: Picture, settings: dict[str, Any]) -> None:
    if (stride := settings["stride"]) > 0:
        height, width = (math.ceil(extent / stride) * stride for extent in picture.size)
        picture.pad(height, width)


def _pad(picture: Picture, settings: dict[str, Any]) -> None:
    height, width = _pair(settings["size"])
    picture.pad(height, width, settings.get("fill_value", 114))


def _fit(picture: Picture, height: int, width: int, value: float) -> None:
    """Scale the image to fit into this size, and put it in the middle."""
    picture.rescale(min(height / picture.size[0], width / picture.size[1]))
    picture.pad(height, width, value, centred=True)


def _resize_for_text_detection(picture: Picture, settings: dict[str, Any]) -> None:
    if "image_shape" in settings:
        picture.resize(*settings["image_shape"][-2:])
    elif "resize_long" in settings:
        factor = settings["resize_long"] / max(picture.size)
        height, width = (math.ceil(int(extent * factor) / 128) * 128 for extent in picture.size)
        picture.resize(height, width)
    else:
        side = settings.get("limit_side_len", 736)
        is_upper_limit = settings.get("limit_type", "min") == "max"
        factor = min(side / max(picture.size), 1) if is_upper_limit else max(side / min(picture.size), 1)
        height, width = (max(round(extent * factor / 32), 1) * 32 for extent in picture.size)
        picture.resize(height, width)


def _resize_for_text_reading(picture: Picture, settings: dict[str, Any]) -> None:
    height, width = settings["image_shape"][-2:]
    picture.resize(height, min(math.ceil(height * picture.size[1] / picture.size[0]), width))
    _normalize(picture, {})
    picture.pad(height, width)


_STEPS: dict[str, Callable[[Picture, dict[str, Any]], None]] = {
    "ClsResizeImg": _resize_for_text_reading,
    "CropImage": _crop,
    "DecodeImage": _decode,
    "DetResizeForTest": _resize_for_text_detection,
    "LetterBoxResize": lambda picture, given: _fit(picture, given["target_size"][0], given["target_size"][1], 127.5),
    "Normalize": _normalize,
    "NormalizeImage": _normalize,
    "Pad": _pad,
    "PadStride": _pad_to_stride,
    "RecResizeImg": _resize_for_text_reading,
    "Resize": _resize,
    "ResizeByShort": lambda picture, given: picture.rescale(given["short_size"] / min(picture.size)),
    "ResizeImage": _resize_for_classes,
    "WarpAffine": lambda picture, given: _fit(picture, given["input_h"], given["input_w"], 0),
}
_LABELS_AND_LAYOUT = ("KeepKeys", "LabelEncode", "Permute", "ToCHWImage")
"""These steps change no pixel. The model's own input says where its channels are."""
