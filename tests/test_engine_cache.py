import dataclasses
from concurrent.futures import ThreadPoolExecutor

import pytest

from conformance.runtime.cache import EngineCache, Key, platform

KEY = Key(b"graph", {"x": ((1,), (2,), (3,))}, {"tf32": False}, ("tensorrt-rtx", "1.6", "GPU A"))
CHANGES = {"graph": b"other", "shapes": {"x": ((1,), (2,), (4,))}, "settings": {"tf32": True}, "platform": ("GPU B",)}


@pytest.mark.parametrize("field", CHANGES)
def test_every_part_of_the_key_counts(tmp_path, field):
    assert EngineCache(tmp_path).get(KEY, lambda: b"first") == b"first"
    assert (
        EngineCache(tmp_path).get(dataclasses.replace(KEY, **{field: CHANGES[field]}), lambda: b"second") == b"second"
    )
    assert EngineCache(tmp_path).get(KEY, lambda: b"third") == b"first"


def test_the_platform_names_the_tensorrt_in_use(lab):
    assert platform()[:2] == (lab.machine.edition, lab.machine.tensorrt)


def test_a_file_that_was_altered_or_renamed_is_never_served(tmp_path):
    cache, other = EngineCache(tmp_path), dataclasses.replace(KEY, graph=b"other")
    cache.get(KEY, lambda: b"an engine")
    [path] = tmp_path.iterdir()
    (tmp_path / f"{other.name}.engine").write_bytes(path.read_bytes())
    path.write_bytes(path.read_bytes().replace(b"an engine", b"an engin3"))
    assert (cache.get(KEY, lambda: b"new"), cache.get(other, lambda: b"own"), cache.hits) == (b"new", b"own", 0)


def test_writers_at_once_never_show_half_a_file(tmp_path):
    engines = [bytes([index]) * 2**20 for index in range(8)]

    def work(index):
        keys = [dataclasses.replace(KEY, graph=bytes([turn])) for turn in range(10)]
        return all(EngineCache(tmp_path).get(key, lambda: engines[index]) in engines for key in keys)

    with ThreadPoolExecutor(8) as pool:
        assert all(pool.map(work, range(8)))
    assert len(list(tmp_path.iterdir())) == 10
