"""The history as a folder of compressed result files, which `conformance publish` keeps."""

import contextlib
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from conformance import outputs
from conformance.history import assess, sources
from conformance.history.accepted import Acceptance
from conformance.history.index import Index
from conformance.history.store import History
from conformance.outputs import kinds
from conformance.results import files


class HistoryFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.index = Index(sources.result_files([path]))

    def load(self, names: Collection[str], accepted: Sequence[Acceptance]) -> History:
        """Return a temporary history of these runs."""
        history = History(name=f"the history {self.path}")
        for file in self.index.files_of(names):
            history.add_beside(files.read(file))
        assess.judge_new(history, accepted)
        return history

    def save(self, history: History, name: str, assessment: assess.Assessment | None = None) -> None:
        """Write a run of a history that `load` returned. Each file is replaced atomically."""
        outdated = self.index.files_of([name])
        for part, verdict in sources.judged_parts(history, name, assessment):
            same_shard = [file for file in outdated if self.index.parts[file].shard == part.shard]
            path = same_shard[0] if same_shard else _free_path(self.path / sources.file_name(name, part))
            files.write(path, part, verdict)
            outdated = [file for file in outdated if file != path]
        for file in outdated:  # `--replace` has changed the number of shards, or these were copies
            outputs.remove(file, kinds.RESULTS)

    def remove(self, names: Collection[str]) -> None:
        for file in self.index.files_of(names):
            outputs.remove(file, kinds.RESULTS)

    def compress(self, names: Collection[str]) -> None:
        """Compress the plain files of these runs."""
        for file in self.index.files_of(names):
            if file.suffix != files.COMPRESSED:
                files.compress(file, _free_path(file))


def _free_path(plain: Path) -> Path:
    """Return a name for the compressed form of a file, that no file has yet."""
    path = plain.with_name(plain.name + files.COMPRESSED)
    while path.exists():
        path = path.with_name(f"_{path.name}")
    return path


@contextlib.contextmanager
def opened(path: Path) -> Iterator[HistoryFolder]:
    """Create the folder if need be, and hold it against other writers."""
    with outputs.locked(path):
        for left_by_a_kill in filter(outputs.is_partial, path.iterdir()):
            with contextlib.suppress(OSError):
                for file in left_by_a_kill.glob(f"*.jsonl{files.COMPRESSED}"):
                    file.unlink()
                left_by_a_kill.rmdir()
        yield HistoryFolder(path)
