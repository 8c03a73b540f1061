"""Draws an answer onto a small copy of the image that the model was given."""

import base64
import io

import numpy as np
from PIL import Image, ImageDraw

from conformance.cases.point import Point
from conformance.inputs import arrays
from conformance.oracle import tasks
from conformance.oracle.tasks import Said, Task

_WIDTH, _HEIGHT = 320, 200
_COLOURS = np.array([[230, 25, 75], [0, 130, 200], [60, 180, 75], [245, 130, 48], [145, 30, 180], [255, 225, 25]])


def thumbnail(point: Point, task: Task, said: Said) -> str:
    """Return a JPEG file in base64."""
    pixels = np.nan_to_num(next(each for each in point.feeds.values() if each.ndim == 4)[0].astype(np.float32))
    pixels = pixels if arrays.is_channels_last((1, *pixels.shape)) else pixels.transpose(1, 2, 0)
    pixels = np.broadcast_to(pixels[..., :3] if pixels.shape[2] >= 3 else pixels[..., :1], (*pixels.shape[:2], 3))
    image = Image.fromarray(((pixels - pixels.min()) / (np.ptp(pixels) or 1) * 255).astype(np.uint8))
    gain = min(_WIDTH / image.width, _HEIGHT / image.height)
    image = image.resize((max(round(image.width * gain), 1), max(round(image.height * gain), 1)))
    if task.name == "segmentation":
        mask = np.asarray(Image.fromarray(said.array[0]).resize(image.size, Image.Resampling.NEAREST)).astype(int)
        tinted = (np.asarray(image) + _COLOURS[(mask - 1) % len(_COLOURS)]) // 2
        image = Image.fromarray(np.where(mask[..., None] > 0, tinted, np.asarray(image)).astype(np.uint8))
    if task.name == "detection":  # a detector gives its boxes in the pixels of the file
        down, across = point.feeds.get("scale_factor", np.ones((1, 2)))[0].astype(float) * gain
        for label, _, *corners in said.array[tasks.confident(task, said.array)]:
            columns, rows = np.sort(np.clip(np.reshape(corners, (2, 2)) * (across, down), -9, 9999), 0).T
            colour = tuple(_COLOURS[int(label) % len(_COLOURS)])
            ImageDraw.Draw(image).rectangle([columns[0], rows[0], columns[1], rows[1]], outline=colour, width=2)
    image.save(file := io.BytesIO(), "JPEG", quality=70)
    return base64.b64encode(file.getvalue()).decode()
