"""Finds the files that `--inputs` names, and reads the arrays of one run from each."""

import glob
import os
import runpy
import tokenize
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from conformance.errors import BadInput, FatalError
from conformance.inputs import arrays
from conformance.inputs.arrays import Declared
from conformance.inputs.deployment import Deployment
from conformance.precision import Array
from conformance.system import limits

_IMAGES = (
    *(".bmp", ".gif", ".jfif", ".jpe", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp"),
    *(".avif", ".heic", ".heif"),  # Pillow may lack their decoders. Such a photo is then named, and not passed over.
)
_ARRAYS = (".npy", ".npz")
_MOST_FILES = 10**6
_DAMAGED_NPZ = (zipfile.BadZipFile, zlib.error, tokenize.TokenError, ValueError, EOFError, MemoryError, RuntimeError)


def find(given: Sequence[Path]) -> tuple[list[Path], int]:
    """Return the files that hold inputs, and the number of other files in the folders and globs."""
    files: dict[Path, None] = {}
    passed_over = 0
    for path in given:
        if not path.is_dir() and (os.path.lexists(path) or not glob.has_magic(str(path))):
            files[path] = None
            continue
        inside = _inside(path)
        usable = [each for each in inside if each.suffix.lower() in (*_IMAGES, *_ARRAYS) and each.name[0] != "."]
        if not usable:
            raise BadInput(f"--inputs {path} has no image, .npy or .npz file among its {len(inside)} files")
        files |= dict.fromkeys(usable)
        passed_over += len(inside) - len(usable)
    return list(files), passed_over


def _inside(folder_or_glob: Path) -> list[Path]:
    def below(path: Path) -> Iterator[Path]:
        yield from () if path.is_dir() else [path]
        for folder, folders, names in os.walk(path):
            folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
            yield from (Path(folder, name) for name in names)

    tops = [folder_or_glob] if folder_or_glob.is_dir() else map(Path, glob.iglob(str(folder_or_glob), recursive=True))  # noqa: PTH207
    found: set[Path] = set()
    for path in (each for top in tops for each in below(top)):
        found.add(path)
        if len(found) > _MOST_FILES:
            raise BadInput(f"--inputs {folder_or_glob} has over {_MOST_FILES:,} files: name a smaller folder")
    return sorted(found)


def is_image(path: Path) -> bool:
    return path.suffix.lower() in _IMAGES


@dataclass(frozen=True)
class Reader:
    declared: Declared
    """The model's inputs, with every extent that the engine will hold fixed."""
    deployment: Deployment
    script: Path | None = None
    """The user's Python file, which then reads every input file."""

    def read(self, path: Path, name: str) -> dict[str, Array]:
        if self.script:
            return self._scripted(path, name)
        return self._image(path, name) if is_image(path) else self._named(_read_arrays(path, name), name)

    def size_key(self, path: Path) -> object:
        """Return something that is equal for files whose arrays have the same shapes, or None if only reading tells."""
        if self.script or not is_image(path) or "MinMaxResize" in dict(self.deployment.steps or ()):  # it crops to ink
            return None
        from conformance.inputs import images

        return images.size_key(path)

    def _image(self, path: Path, name: str) -> dict[str, Array]:
        from conformance.inputs import images  # OpenCV is slow to import

        declared, described = self.declared, arrays.describing(self.declared)
        image = arrays.image_input(declared)
        if image is None or declared.keys() - described != {image}:
            advice = "pass an .npz, or --preprocess FILE.py"
            raise BadInput(f"{name} is an image, but the model's inputs are {', '.join(declared)}: {advice}")
        shape = declared[image][1]
        is_last = arrays.is_channels_last(shape)
        picture = images.prepare(path, name, self.deployment, (shape[3 if is_last else 1], *arrays.image_size(shape)))
        batch = max(shape[0], 1)
        pixels = picture.pixels if is_last else picture.pixels.transpose(2, 0, 1)
        given = {each: arrays.description(each, batch, picture.resized_to, picture.scale) for each in described}
        return given | {image: np.broadcast_to(pixels, (batch, *pixels.shape))}

    def _named(self, given: dict[str, Array], source: str) -> dict[str, Array]:
        """Give the model's own names to arrays that were saved with none."""
        if not given or list(given) != [f"arr_{index}" for index in range(len(given))] or "arr_0" in self.declared:
            return given
        names = list(self.declared) if len(given) == len(self.declared) else [arrays.only_input(self.declared, source)]
        return dict(zip(names, given.values(), strict=True)) if len(names) == len(given) else given

    def _scripted(self, path: Path, name: str) -> dict[str, Array]:
        preprocess = self._function
        try:
            given = preprocess(str(path))
        except Exception as error:
            raise BadInput(f"{self.script} cannot preprocess {name}: {error!r}") from None
        if not isinstance(given, Mapping):
            raise FatalError(f"{self.script}: preprocess must return a dict of arrays, not a {type(given).__name__}")
        return {key: np.asarray(array) for key, array in given.items()}

    @cached_property
    def _function(self) -> Callable[[str], Any]:
        try:
            function = runpy.run_path(str(self.script)).get("preprocess")
        except (Exception, SystemExit) as error:
            raise FatalError(f"--preprocess {self.script} cannot be loaded: {error!r}") from None
        if not callable(function):
            raise FatalError(f"--preprocess {self.script} must define a function preprocess(path)")
        return function


def _read_arrays(path: Path, name: str) -> dict[str, Array]:
    try:
        if path.suffix.lower() == ".npy":
            mapped = np.lib.format.open_memmap(path, "r")
            limits.check_tensor(name, mapped.shape)
            return {"arr_0": np.array(mapped)}
        with zipfile.ZipFile(path) as file:
            for member in file.infolist():
                limits.check_bytes(f"{member.filename} in {name}", member.file_size, limits.TENSOR_ELEMENTS * 8 + 256)
        with np.load(path, allow_pickle=False) as saved:
            return {key: np.asarray(saved[key]) for key in saved}
    except OSError as error:
        raise BadInput(f"cannot read {name}: {error.strerror}") from None
    except _DAMAGED_NPZ as error:
        message = f"{name} is damaged, or not a file of plain arrays, as numpy.save or numpy.savez writes ({error})"
        raise BadInput(message) from None
