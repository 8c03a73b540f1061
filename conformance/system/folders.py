"""Plugin folders: the suite's own and the user's, loaded the same way.

A folder may hold `op.py` (op records), `convert.py` (converters), `plugin.py` (the IPluginV3 and its creator) and
`compiled.py` (how ops map to the plugins of a C++ library). Each is imported only by the processes that need it, so
collecting never imports TensorRT.
"""

import hashlib
import importlib
import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from conformance.errors import BadInput, FatalError, fatal_if_storage
from conformance.system import paths

_PARTS = ("op", "convert", "plugin", "compiled")


@dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def is_users(self) -> bool:
        return not self.path.is_relative_to(paths.PLUGINS)

    def has(self, part: str) -> bool:
        return (self.path / f"{part}.py").is_file()

    def load(self, part: str) -> ModuleType | None:
        """Import one file of the folder, if it is there. The folder is a package, so relative imports work."""
        file = self.path / f"{part}.py"
        if not file.is_file():
            return None
        package = "conformance_plugin_" + hashlib.sha256(bytes(self.path)).hexdigest()[:12]
        sys.modules.setdefault(package, ModuleType(package)).__path__ = [str(self.path)]
        try:
            return importlib.import_module(f"{package}.{part}")
        except Exception as error:
            if fatal := fatal_if_storage(error):
                raise fatal from error
            frames = traceback.extract_tb(error.__traceback__)
            own_frames = [frame for frame in frames if Path(frame.filename).is_relative_to(self.path)]
            place = f"{own_frames[-1].filename}:{own_frames[-1].lineno}" if own_frames else file
            cause = error if isinstance(error, BadInput) else f"{type(error).__name__}: {error}"
            raise FatalError(f"{place}: {cause}") from error


def discover(user: Iterable[str | Path] = ()) -> tuple[Folder, ...]:
    """Return the built-in plugin folders, and then the user's.

    Each of `user` is a plugin folder or a folder of them. One with the name of a built-in plugin replaces it.
    """
    found: dict[str, Folder] = {}
    for root in map(Path, (paths.PLUGINS, *user)):
        if not root.is_dir():
            raise BadInput(f"the plugin folder {root} does not exist")
        folders = [root] if _holds_plugin(root) else sorted(filter(_holds_plugin, root.iterdir()))
        if not folders:
            raise BadInput(f"the plugin folder {root} holds no op.py, convert.py or plugin.py, and no compiled.py")
        found.update({folder.resolve().name: Folder(folder.resolve()) for folder in folders})
    return tuple(found.values())


def _holds_plugin(path: Path) -> bool:
    return any((path / f"{part}.py").is_file() for part in _PARTS)
