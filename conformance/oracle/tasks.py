"""Says whether two answers are the same in the terms of a model's task. docs/data.md describes each task."""

import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from conformance.precision import Array, Shape, is_float

_LEAST_BOX_IOU, _LEAST_MASK_IOU, _LEAST_COSINE = 0.5, 0.9, 0.995
_RIVAL_IOU, _RIVAL_SCORE = 0.4, 0.1
"""NMS drops a box for one that overlaps it by more than its threshold, which is seldom lower, and scores no less."""
_SMALLEST_MASK = 200
"""In pixels. The IoU of a smaller mask is taken as if it had so many, since a few pixels at its edge always flip."""
_MOST_SHOWN = 6


@dataclass(frozen=True)
class Said:
    """A model's answer to one input, in a form that is small enough to keep for thousands."""

    content: bytes
    dtype: str
    shape: Shape

    @classmethod
    def of(cls, array: Array) -> "Said":
        return cls(zlib.compress(array.tobytes(), 1), array.dtype.name, array.shape)

    @property
    def array(self) -> Array:
        return np.frombuffer(zlib.decompress(self.content), self.dtype).reshape(self.shape)


class Match(NamedTuple):
    distance: float = 0.0
    """From 0 to 1, or in characters."""
    is_same: bool = True
    size: int = 1
    """The number of characters."""
    is_beyond_ties: bool = False
    """Whether the answers themselves show that no near-tie explains their difference."""


@dataclass(frozen=True)
class Task:
    name: str
    output: int = 0
    labels: Sequence[str] = ()
    threshold: float | None = None
    """The score from which a pixel or a box counts."""
    is_doubtful: bool = False
    """Whether nothing speaks for this task, but that no other fits."""

    @property
    def kind(self) -> "Kind":
        return KINDS[self.name]

    def read(self, outputs: Sequence[Array]) -> Said:
        return Said.of(self.kind.read(self, outputs[self.output]))

    def match(self, paddles: Said, own: Said) -> Match:
        return self.kind.match(self, paddles.array, own.array)

    def show(self, said: Said) -> str:
        return self.kind.show(self, said.array)

    def label(self, index: float) -> str:
        return self.labels[int(index)] if 0 <= index < len(self.labels) else f"class {index:.0f}"


class Kind(NamedTuple):
    noun: str
    fits: Callable[[str, Shape], bool]
    """Says whether an output of this dtype and shape can be the answer."""
    read: Callable[[Task, Array], Array]
    match: Callable[[Task, Array, Array], Match]
    show: Callable[[Task, Array], str]
    figure: Callable[[Sequence[Match]], str] = lambda matches: ""


def _floats(output: Array) -> Array:
    return np.nan_to_num(output.astype(np.float32), copy=False)


def _winners(task: Task, output: Array) -> Array:
    return (output.astype(np.float32).argmax(-1) if is_float(output.dtype.name) else output).astype(np.int32)


def _equal(task: Task, paddles: Array, own: Array) -> Match:
    return Match() if np.array_equal(paddles, own) else Match(1, False)


def _listed(items: Sequence[str]) -> str:
    more = [f"and {len(items) - _MOST_SHOWN} more"] if items[_MOST_SHOWN:] else []
    return ", ".join([*items[:_MOST_SHOWN], *more]) or "nothing"


def _lines(steps: Array) -> list[Array]:
    """Decode by CTC: merge repeats, and drop the blank, which is class 0."""
    return [line[(np.diff(line, prepend=-1) != 0) & (line != 0)] for line in steps]


def _match_text(task: Task, paddles: Array, own: Array) -> Match:
    pairs = list(zip(_lines(paddles), _lines(own), strict=False))
    edits = sum(_edit_distance(*pair) for pair in pairs)
    return Match(edits, not edits, sum(len(line) for line, _ in pairs))


def _edit_distance(first: Array, second: Array) -> int:
    row = places = np.arange(len(second) + 1)
    for count, character in enumerate(first, 1):
        row = np.concatenate([[count], np.minimum(row[1:] + 1, row[:-1] + (second != character))])
        row = np.minimum.accumulate(row - places) + places
    return int(row[-1])


def _show_text(task: Task, steps: Array) -> str:
    def character(index: int) -> str:
        return task.labels[index] if index < len(task.labels) else f"[{index}]"

    return _listed([f'"{"".join(map(character, line))}"' for line in _lines(steps)])


def confident(task: Task, boxes: Array) -> Array:
    """Return which rows of class, score and corners count. If none reaches the threshold, the best few do."""
    scores = boxes[:, 1]
    least = min(task.threshold or 0.5, np.sort(scores)[-_MOST_SHOWN:].min(initial=1))
    counts = scores >= (task.threshold or 0.5)
    return (counts if counts.any() else scores >= least) & (boxes[:, 0] >= 0)


def _overlaps(first: Array, second: Array) -> Array:
    low, high = np.maximum(first[:, None, 2:4], second[:, 2:4]), np.minimum(first[:, None, 4:6], second[:, 4:6])
    shared = (high - low).clip(0).prod(2)
    areas = [(each[:, 4:6] - each[:, 2:4]).clip(0).prod(1) for each in (first, second)]
    union = areas[0][:, None] + areas[1] - shared
    # A box that is cut down to a line or a point overlaps nothing, but may still be in the same place.
    is_in_place = np.abs(first[:, None, 2:6] - second[:, 2:6]).max(2, initial=0) <= 1
    return np.where(is_in_place, 1, shared / np.maximum(union, 1e-9))


def _match_boxes(task: Task, paddles: Array, own: Array) -> Match:
    """A box needs a partner of any score, so one that only crosses the threshold is no difference."""
    alone = total = 0
    is_beyond_ties = False
    for boxes, others in ((paddles, own), (own, paddles)):
        counted = boxes[confident(task, boxes)]
        overlaps, scores = _overlaps(counted, others), counted[:, 1]
        is_alone = ~((overlaps >= _LEAST_BOX_IOU) & (counted[:, :1] == others[:, 0])).any(1)
        has_rival = ((overlaps >= _RIVAL_IOU) & (others[:, 1] >= scores[:, None] - _RIVAL_SCORE)).any(1)
        is_at_the_cut = (
            scores <= max(each[:, 1].min(initial=1) if each.size else 0 for each in (boxes, others)) + _RIVAL_SCORE
        )
        is_beyond_ties |= bool((is_alone & ~has_rival & ~is_at_the_cut).any())
        alone, total = alone + int(is_alone.sum()), total + len(counted)
    return Match(alone / max(total, 1), not alone, is_beyond_ties=is_beyond_ties)


def _show_boxes(task: Task, boxes: Array) -> str:
    rows = sorted(boxes[confident(task, boxes)].tolist(), key=lambda row: -row[1])
    return _listed([f"{task.label(row[0])} {row[1]:.2f} at {[round(each) for each in row[2:6]]}" for row in rows])


def _mask(task: Task, output: Array) -> Array:
    if is_float(output.dtype.name) and output.ndim == 4 and output.shape[1] > 1:
        output = output.astype(np.float32).argmax(1)
    elif is_float(output.dtype.name):
        output = output.astype(np.float32) > (task.threshold or 0.5)
    return output.reshape(-1, *output.shape[-2:]).astype(np.uint16)


def _match_masks(task: Task, paddles: Array, own: Array) -> Match:
    """Class 0 counts as the background if there are only two."""
    if paddles.shape != own.shape:
        return Match(1, False)
    differing = int(np.count_nonzero(paddles != own))
    if max(paddles.max(), own.max()) <= 1:
        distance = differing / max(int(np.count_nonzero(paddles | own)), _SMALLEST_MASK)
    else:
        distance = 2 * differing / max(paddles.size + differing, _SMALLEST_MASK)
    return Match(distance, distance <= 1 - _LEAST_MASK_IOU)


def _show_mask(task: Task, mask: Array) -> str:
    shares = np.bincount(mask.ravel()) / mask.size
    return _listed([f"{task.label(at)} {shares[at]:.1%}" for at in np.argsort(-shares) if shares[at]])


def _match_vectors(task: Task, paddles: Array, own: Array) -> Match:
    if paddles.shape != own.shape:
        return Match(1, False)
    first, second = paddles.astype(np.float64), own.astype(np.float64)
    lengths = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    cosine = np.where(lengths > 0, (first * second).sum(-1) / np.maximum(lengths, 1e-300), (first == second).all(-1))
    return Match(1 - float(cosine.min()), bool(cosine.min() >= _LEAST_COSINE))


def _least(name: str, digits: int) -> Callable[[Sequence[Match]], str]:
    return lambda matches: f"the least {name} is {1 - max(each.distance for each in matches):.{digits}f}"


def _error_rate(matches: Sequence[Match]) -> str:
    rate = sum(each.distance for each in matches) / max(sum(each.size for each in matches), 1)
    return f"the character error rate is {rate:.2%}"


KINDS = {
    "classification": Kind(
        "top class",
        lambda dtype, shape: len(shape) == 2 or (len(shape) == 1 and not is_float(dtype)),
        _winners,
        _equal,
        lambda task, winners: _listed(list(map(task.label, winners.ravel()))),
    ),
    "detection": Kind(
        "boxes",
        lambda dtype, shape: is_float(dtype) and len(shape) in (2, 3) and 6 <= shape[-1] <= 8,
        lambda task, output: _floats(output).reshape(-1, output.shape[-1])[:, :6],
        _match_boxes,
        _show_boxes,
    ),
    "segmentation": Kind(
        "mask", lambda dtype, shape: len(shape) in (3, 4), _mask, _match_masks, _show_mask, _least("IoU", 3)
    ),
    "text": Kind(
        "text", lambda dtype, shape: len(shape) == 2 + is_float(dtype), _winners, _match_text, _show_text, _error_rate
    ),
    "embedding": Kind(
        "embedding",
        lambda dtype, shape: is_float(dtype) and len(shape) >= 2,
        lambda task, output: _floats(output).reshape(len(output), -1),
        _match_vectors,
        lambda task, vectors: _listed([f"{each:.4g}" for each in vectors.ravel()]),
        _least("cosine", 5),
    ),
    "none": Kind("", lambda dtype, shape: True, lambda task, output: np.zeros(0), _equal, lambda task, nothing: ""),
}
