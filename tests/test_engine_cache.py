import dataclasses

import pytest

from conformance.errors import FatalError
from conformance.runtime.cache import EngineCache, Key, platform
from conformance.system import archive, outputs
from conformance.system.outputs import kinds

KEY = Key(b"graph", {"x": ((1,), (2,), (3,))}, {"tf32": False}, ("tensorrt-rtx", "1.6", "GPU A"))
CHANGES = {"graph": b"other", "shapes": {"x": ((1,), (2,), (4,))}, "settings": {"tf32": True}, "platform": ("GPU B",)}


@pytest.mark.parametrize("field", CHANGES)
def test_every_part_of_the_key_counts(tmp_path, field):
    assert EngineCache(tmp_path).get(KEY, lambda: b"first") == b"first"
    assert (
        EngineCache(tmp_path).get(dataclasses.replace(KEY, **{field: CHANGES[field]}), lambda: b"second") == b"second"
    )
    assert EngineCache(tmp_path).get(KEY, lambda: b"third") == b"first"


def test_the_platform_names_the_tensorrt_in_use(workers):
    assert platform()[:2] == (workers.machine.edition, workers.machine.tensorrt)


def test_a_file_that_was_altered_or_renamed_is_never_served(tmp_path):
    cache, other = EngineCache(tmp_path), dataclasses.replace(KEY, graph=b"other")
    cache.get(KEY, lambda: b"an engine")
    [path] = tmp_path.iterdir()
    (tmp_path / f"{other.name}.engine").write_bytes(path.read_bytes())
    path.write_bytes(path.read_bytes().replace(b"an engine", b"an engin3"))
    assert (cache.get(KEY, lambda: b"new"), cache.get(other, lambda: b"own"), cache.hits) == (b"new", b"own", 0)


def test_a_reader_never_sees_a_file_that_is_being_written(tmp_path, monkeypatch):
    """The entry is packed while its file is open, so that is the moment to look at the folder."""
    seen, pack = [], archive.pack

    def look_and_pack(*arguments):
        seen.append([path.name for path in tmp_path.glob("*.engine")])
        return pack(*arguments)

    monkeypatch.setattr(archive, "pack", look_and_pack)
    EngineCache(tmp_path).get(KEY, lambda: b"an engine")
    assert seen == [[]] and [path.name for path in tmp_path.iterdir()] == [f"{KEY.name}.engine"]


def test_a_write_that_fails_keeps_the_old_file(tmp_path):
    path = tmp_path / ("0" * 32)
    path.write_bytes(b"old")
    with pytest.raises(FatalError), outputs.opened(path, kinds.CACHED) as file:
        file.write(b"half of the n")
        raise OSError
    assert path.read_bytes() == b"old" and list(tmp_path.iterdir()) == [path]
