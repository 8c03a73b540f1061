"""Reads an image file as 8-bit pixels, and prepares it for a model."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

from conformance.errors import BadInput
from conformance.inputs import steps
from conformance.inputs.deployment import Deployment
from conformance.inputs.picture import Picture
from conformance.precision import Array, Shape
from conformance.system import limits

_DEPTHS = (8, 10, 12, 14, 16)
"""The bits that a camera or a scanner fills, in a file of 16."""
_UNREADABLE = (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError)


def prepare(path: Path, name: str, deployment: Deployment, declared: Shape) -> Picture:
    """Read the image and preprocess it. `declared` is the model's channels, height and width, with -1 for any."""
    is_gray = declared[0] == 1 and not steps.makes_gray(deployment)
    picture = Picture.of(_pixels(path, name, "L" if is_gray else "RGB"))
    steps.apply(picture, deployment, declared, name)
    return picture


def size_key(path: Path) -> object:
    """Return something that is equal for images of the same size, without decoding them. It is None for a bad file."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            # Pillow decodes a PNG to find its tags, unless they come first.
            return file.size, (Image.Image.getexif(file) if file.format == "PNG" else file.getexif()).get(0x0112)
    except _UNREADABLE:
        return None


def _pixels(path: Path, name: str, mode: str) -> Array:
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path) as file:
            limits.check_tensor(name, (file.height, file.width))
            ImageOps.exif_transpose(file, in_place=True)
            image = Image.fromarray(_eight_bits(np.asarray(file))) if file.mode[0] in "IF" else file
            return np.atleast_3d(np.asarray(image if image.mode == mode else image.convert(mode)))
    except _UNREADABLE as error:
        cause = "it is not an image that Pillow can read" if isinstance(error, Image.UnidentifiedImageError) else error
        raise BadInput(f"cannot read the image {name}: {getattr(error, 'strerror', None) or cause}") from None


def _eight_bits(deep: Array) -> Array:
    """Scale integers from the fewest bits that hold them, and floats from 1 or 255. Stretch anything else."""
    deep = np.nan_to_num(deep, posinf=0, neginf=0)
    low, high = min(deep.min(), 0), deep.max()
    if deep.dtype.kind == "f":
        white = next((each for each in (1, 255) if high <= each), high)
    elif not (deep % 257).any():  # 8 bits that were saved as 16
        white = max(high, 2**16 - 1)
    else:
        white = next((2**bits - 1 for bits in _DEPTHS if high < 2**bits), high)
    return np.rint((deep.astype(np.float32) - low) * (255 / (float(white) - low))).astype(np.uint8)
