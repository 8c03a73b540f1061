"""A user's input files as one set. Only one file's arrays are in memory at a time."""

import contextlib
import dataclasses
import functools
import hashlib
import io
import shutil
import tempfile
import weakref
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from conformance.cases.data import FEW, Data
from conformance.cases.point import Point
from conformance.errors import BadInput, FatalError
from conformance.inputs import arrays, files
from conformance.inputs.arrays import Declared
from conformance.inputs.deployment import Deployment
from conformance.oracle.tasks import Task
from conformance.precision import Array, Precision, Shape
from conformance.system import archive, paths

_KIND, _FORMAT = "inputs", 1


@dataclass
class _Packed:
    files: dict[str, tuple[str, bytes]]
    """The suffix and the content of each file."""
    declared: dict[str, tuple[str, Shape]]
    deployment: Deployment


@dataclass
class DataSet:
    paths: dict[str, Path]
    """The files that could be read, by the names that the user knows them by."""
    reader: files.Reader
    unread: dict[str, str] = field(default_factory=dict)
    """Why each of the others could not."""
    passed_over: int = 0
    extremes: list[str] = field(default_factory=list)
    """The first file, and those that have the least and the greatest of each extent."""
    digest: str = ""

    @classmethod
    def scan(cls, given: Sequence[Path], reader: files.Reader) -> "DataSet":
        """Find the files and their shapes. Of the images that have one size, only the first is decoded for that."""
        found, passed_over = files.find(given)
        data, hasher = cls({}, reader, passed_over=passed_over), hashlib.sha256()
        ends: dict[object, tuple[int, str]] = {}
        sizes: set[object] = set()
        for name, path in ((str(path), path) for path in found):
            try:
                if (size := reader.size_key(path)) is None or size not in sizes:
                    for end, extent in _signed_extents(data.read(name, path)):
                        if end not in ends or extent > ends[end][0]:
                            ends[end] = extent, name
                    sizes.add(size)
                with path.open("rb") as file:
                    hasher.update(hashlib.file_digest(file, "sha256").digest())
                data.paths[name] = path
            except FatalError:
                raise
            except (BadInput, OSError) as error:
                data.unread[name] = str(error)
        if not data.paths:
            raise BadInput(next(iter(data.unread.values())))
        names = list(data.paths)
        chosen = names if len(names) <= FEW else [names[0], *(name for _, name in ends.values())]
        data.extremes, data.digest = list(dict.fromkeys(chosen)), hasher.hexdigest()
        return data

    @property
    def noun(self) -> str:
        return "image" if all(map(files.is_image, self.paths.values())) else "input"

    @property
    def assumed(self) -> str | None:
        """Return what was assumed of the preprocessing, if nothing says how it is done."""
        if self.reader.script or not any(map(files.is_image, self.paths.values())) or self.reader.deployment.steps:
            return None
        return "nothing says how images are preprocessed, so they were resized, and normalized as RGB for ImageNet"

    def read(self, name: str, path: Path | None = None) -> dict[str, Array]:
        """Return the file's arrays. They may have other extents than the model declares."""
        return arrays.checked(self._any_extents, self.reader.read(path or self.paths[name], name), name)

    def point(self, name: str, precision: Precision, declared: Declared | None = None) -> Point:
        point = arrays.from_arrays(declared or self._any_extents, self.read(name), precision, name)
        return dataclasses.replace(point, name=Path(name).name, file=name)

    def points(self, declared: Declared, profiles: Mapping[str, Sequence[Shape]], precision: Precision) -> list[Point]:
        """Return the runs that span the engine's shapes. `profiles` are those that the user asks for."""
        points = [self.point(name, precision, declared) for name in self.extremes]
        for point, (key, (low, _, high)) in ((point, each) for point in points for each in profiles.items()):
            if not np.array_equal(np.clip(point.feeds[key].shape, low, high), point.feeds[key].shape):
                raise BadInput(f"{point.file} gives {point.input_shapes}, which is outside --shape")
        if all(low == high for low, _, high in profiles.values()):
            return [dataclasses.replace(points[0], name="opt"), *points[1:]]
        first = self._without_descriptions(self.extremes[0])
        for at, name in enumerate(("min", "opt", "max")):
            fitted = {key: _fitted(array, profiles[key][at]) for key, array in first.items() if key in profiles}
            points.insert(at, arrays.from_arrays(declared, first | fitted, precision, "--shape", name))
        return points

    def together(self, precision: Precision) -> Point | None:
        """Return two files as one batch, cut to the extents that both have, or None if there is no such batch."""
        if len(self.paths) < 2 or any(shape[:1] != (-1,) for _, shape in self.reader.declared.values()):
            return None
        names = [*self.extremes[:2], *(name for name in list(self.paths)[:FEW] if name not in self.extremes)][:2]
        try:
            first, second = map(self.read, names)
        except BadInput:
            return None
        batch = {}
        for key in first:
            shape = (1, *np.minimum(first[key].shape, second[key].shape)[1:])
            batch[key] = np.concatenate([_fitted(each[key], shape) for each in (first, second)])
        label = f"{names[0]} and {names[1]} in one batch"
        point = arrays.from_arrays(self._any_extents, batch, precision, label, "batch")
        return dataclasses.replace(point, file=label)

    def data(self, precision: Precision, task: Task) -> Data:
        point = functools.partial(self.point, precision=precision)
        facts = self.digest, self.noun, self.passed_over, self.assumed, dict(self.unread)
        return Data(list(self.paths), task, *facts, point=point, pack=self.pack)

    def pack(self) -> bytes:
        """Return the files for a bundle. A bundle holds no code, so where a script reads them, it holds its arrays."""
        packed = {}
        for name, path in self.paths.items():
            with contextlib.suppress(BadInput, OSError):  # it is then named as unread
                if self.reader.script:
                    np.savez_compressed(file := io.BytesIO(), allow_pickle=False, **self.read(name))
                packed[name] = (".npz", file.getvalue()) if self.reader.script else (path.suffix, path.read_bytes())
        return archive.pack(_KIND, _FORMAT, _Packed(packed, dict(self.reader.declared), self.reader.deployment))

    @classmethod
    def unpack(cls, content: bytes, what: str) -> "DataSet":
        """Write the files that `pack` returned into a folder that lasts as long as the set."""
        with archive.reading(what):
            packed = archive.convert(archive.unpack(_KIND, _FORMAT, content, what), _Packed)
        data = cls({}, files.Reader(packed.declared, packed.deployment))
        folder = Path(tempfile.mkdtemp(prefix="conformance-inputs-"))
        weakref.finalize(data, shutil.rmtree, folder, ignore_errors=True)
        for number, (name, (suffix, file)) in enumerate(packed.files.items()):
            data.paths[name] = folder / f"{number}.{paths.file_name(suffix[1:])}"
            data.paths[name].write_bytes(file)
        return data

    @property
    def _any_extents(self) -> Declared:
        """A detector's descriptions keep their shapes, by which they are known."""
        declared = self.reader.declared
        return {
            **arrays.relaxed(declared),
            **{name: (declared[name][0], (-1, 2)) for name in arrays.describing(declared)},
        }

    def _without_descriptions(self, name: str) -> dict[str, Array]:
        return {
            key: each for key, each in self.read(name).items() if key not in arrays.describing(self.reader.declared)
        }


def _signed_extents(given: Mapping[str, Array]) -> Iterator[tuple[object, int]]:
    for name, array in given.items():
        for axis, extent in enumerate(array.shape):
            yield from (((name, axis, sign), sign * extent) for sign in (1, -1))


def _fitted(array: Array, shape: Shape) -> Array:
    """Cut the array to this shape, or repeat it up to that."""
    return array[np.ix_(*(np.arange(extent) % own for extent, own in zip(shape, array.shape, strict=True)))]
