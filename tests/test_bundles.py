import json
import zipfile

import pytest

from conformance.cases.point import Tensor
from conformance.cases.values import integers
from conformance.reference.data import Reference

CASE = "--case=dcnv2-fp16-groups2-lowered"


@pytest.fixture
def bundle(project):
    path = project.path.parent / "的 bundle.zip"
    assert project.conformance("bundle", "-o", path, "--case=dcnv2-fp16-groups2", "--seed=3").status == 0
    return path


def test_a_host_with_no_paddle_gets_the_same_results(checkout, bundle):
    direct = checkout.pytest(CASE, "--seed=3").run.results
    (checkout.path / "paddle.py").write_text("raise ImportError('no Paddle here')")
    checkout.environment["CONFORMANCE_CACHE"] = str(checkout.path / "empty")
    outcome = checkout.pytest(CASE, "--bundle", bundle)  # a path outside the project, as a word of its own
    assert (outcome.status, outcome.run.seed, outcome.run.results) == (0, 3, direct)


def cut_off(project, bundle):
    bundle.write_bytes(bundle.read_bytes()[:-200])


def flipped(project, bundle):
    data = bytearray(bundle.read_bytes())
    data[len(data) // 2] ^= 1
    bundle.write_bytes(data)


def newer(project, bundle):
    with zipfile.ZipFile(bundle, "w") as file:
        file.writestr("manifest.json", json.dumps({"format": 99}))


def edited(project, bundle):
    with zipfile.ZipFile(bundle) as file:
        members = {name: file.read(name) for name in file.namelist()}
    manifest = json.loads(members["manifest.json"])
    manifest["definitions"] = dict.fromkeys(manifest["definitions"], "an earlier one")
    with zipfile.ZipFile(bundle, "w") as file:
        for name, content in (members | {"manifest.json": json.dumps(manifest)}).items():
            file.writestr(name, content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut_off, "corrupt or cut off"),
        (flipped, "corrupt or cut off"),
        (newer, "has format 99"),
        (edited, "out of date"),
    ],
)
def test_a_bad_bundle_is_refused_by_name(project, bundle, damage, message):
    damage(project, bundle)
    outcome = project.conformance("run", CASE, "--bundle", bundle)
    assert outcome.status == 2
    assert str(bundle) in outcome.output and message in outcome.output and "Traceback" not in outcome.output


def test_a_bundle_is_not_stretched_to_what_it_lacks(project, bundle):
    for option, message in (
        ("--seed=4", "seed 3"),
        ("--tier=nightly", "pr tier"),
        ("--case=*-batch2-*", "does not hold"),
    ):
        outcome = project.conformance("run", option, "--bundle", bundle)
        assert outcome.status == 2 and message in outcome.output


def test_a_sample_of_a_sparse_output_holds_more_than_zeros(project):
    case = "--case=one_hot-long-int32-static-shape3-classes2503"
    assert project.conformance("bundle", "-o", "small.zip", case, "--sample=256").status == 0
    found = project.pytest(case, "-m", "convert", "--bundle=small.zip").of("convert")
    assert found.outcome == "passed" and found.sampled


@pytest.mark.parametrize(("bounds", "dtype"), [((False, True), "bool"), ((2**60 + 1, 2**60 + 9), "int64")])
def test_a_recipe_comes_back_as_it_was_written(bounds, dtype):
    tensor = Tensor.generate("x", (40,), dtype, integers(*bounds), 1)
    [read] = Reference.unpack(Reference(b"", [tensor], [], 0).pack(), "it").weights
    assert repr(read.recipe) == repr(tensor.recipe) and (read.array == tensor.array).all()
