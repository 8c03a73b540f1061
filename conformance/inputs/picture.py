"""An image on its way through preprocessing. It is resized by the library that Paddle's toolkits use."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np
from PIL import Image

from conformance.precision import Array
from conformance.system import limits

_OPENCV = {"nearest": 0, "linear": 1, "bilinear": 1, "bicubic": 2, "cubic": 2, "area": 3, "lanczos4": 4}
_PILLOW = {"nearest": 0, "lanczos4": 1, "lanczos": 1, "linear": 2, "bilinear": 2, "bicubic": 3, "box": 4}


@dataclass
class Picture:
    pixels: Array
    """With the axes row, column and channel. They stay in 8 bits until they are normalized, as in the toolkits."""
    resized_to: tuple[int, int]
    """The height and width that a detector is told."""
    scale: tuple[float, float] = (1.0, 1.0)

    @classmethod
    def of(cls, pixels: Array) -> "Picture":
        return cls(pixels, (pixels.shape[0], pixels.shape[1]))

    @property
    def size(self) -> tuple[int, int]:
        return self.pixels.shape[0], self.pixels.shape[1]

    def resize(self, height: int, width: int, method: int | str = "linear", backend: str = "cv2") -> None:
        """`method` is the filter's name, or its number in OpenCV."""
        size = max(int(height), 1), max(int(width), 1)
        limits.check_tensor("the resized image", (*size, 3))
        self.scale = self.scale[0] * size[0] / self.size[0], self.scale[1] * size[1] / self.size[1]
        if backend == "pil":
            image = Image.fromarray(self.pixels if self.pixels.shape[2] > 1 else self.pixels[..., 0])
            resized = np.asarray(image.resize(size[::-1], _PILLOW[str(method).lower()]))
        else:
            code = method if isinstance(method, int) else _OPENCV[method.lower()]
            resized = self.pixels if size == self.size else cv2.resize(self.pixels, size[::-1], interpolation=code)
        self.pixels, self.resized_to = np.atleast_3d(resized), size

    def rescale(self, factor: float, *how: Any, multiple: int | None = None) -> None:
        height, width = (rounded_up(round(extent * factor), multiple) for extent in self.size)
        self.resize(height, width, *how)

    def zoom(self, height: int, width: int, centre: Sequence[float], span: float) -> None:
        """Show `span` pixels around `centre`, a row and a column, across the width of a black canvas."""
        corners = np.array([[0, 0], [0, -0.5], [-0.5, -0.5]])
        before, after = centre[::-1] + corners * span, np.array([width, height]) / 2 + corners * width
        self.warp(height, width, cv2.getAffineTransform(before.astype(np.float32), after.astype(np.float32)))

    def warp(self, height: int, width: int, matrix: Array) -> None:
        limits.check_tensor("the warped image", (height, width, 3))
        self.pixels = np.atleast_3d(cv2.warpAffine(np.ascontiguousarray(self.pixels), matrix, (width, height)))

    def pad(self, height: int, width: int, value: Any = 0, corner: tuple[int, int] = (0, 0), dtype: Any = None) -> None:
        limits.check_tensor("the padded image", (height, width, 3))
        (rows, columns), (top, left), dtype = self.size, corner, np.dtype(dtype or self.pixels.dtype)
        if rows > height or columns > width:
            raise ValueError(f"the image is {rows}x{columns}, and cannot be padded to {height}x{width}")
        canvas = np.full((height, width, self.pixels.shape[2]), value if dtype.kind == "f" else np.rint(value), dtype)
        canvas[top : top + rows, left : left + columns] = self.pixels
        self.pixels = canvas

    def normalize(self, mean: Any, deviation: Any, scale: float = 1 / 255) -> None:
        mean, deviation = np.array(mean, float), np.array(deviation, float)
        if self.pixels.shape[2] == 1:
            mean, deviation = mean.ravel()[0], deviation.ravel()[0]
        self.pixels = self.pixels.astype(np.float32) * (scale / deviation).astype(np.float32)
        self.pixels -= (mean / deviation).astype(np.float32)

    def swap_colours(self) -> None:
        self.pixels = np.ascontiguousarray(self.pixels[..., ::-1])

    def to_gray(self) -> None:
        """Put the gray level into all three channels. The toolkits take the channels for blue, green and red here."""
        self.pixels = np.dstack([cv2.cvtColor(self.pixels, cv2.COLOR_BGR2GRAY)] * 3)


def rounded_up(extent: float, multiple: int | None) -> int:
    return math.ceil(extent / multiple) * multiple if multiple else int(extent)
