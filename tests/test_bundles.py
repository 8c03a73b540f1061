import json
import zipfile

import pytest

CASE = "--case=dcnv2-fp16-groups2-lowered"


@pytest.fixture
def bundle(checkout):
    path = checkout.path.parent / "的 bundle.zip"
    assert checkout.conformance("bundle", "-o", path, "--case=dcnv2-fp16-groups2", "--seed=3").status == 0
    return path


def test_a_host_with_no_paddle_gets_the_same_results(checkout, bundle):
    direct = checkout.pytest(CASE, "--seed=3").run.results
    (checkout.path / "paddle.py").write_text("raise ImportError('no Paddle here')")
    checkout.environment["CONFORMANCE_CACHE"] = str(checkout.path / "empty")
    outcome = checkout.pytest(CASE, "--bundle", bundle)  # a path outside the checkout, as a word of its own
    assert (outcome.status, outcome.run.seed, outcome.run.results) == (0, 3, direct)


def cut_off(checkout, bundle):
    bundle.write_bytes(bundle.read_bytes()[:-200])


def flipped(checkout, bundle):
    data = bytearray(bundle.read_bytes())
    data[len(data) // 2] ^= 1
    bundle.write_bytes(data)


def newer(checkout, bundle):
    with zipfile.ZipFile(bundle, "w") as file:
        file.writestr("manifest.json", json.dumps({"format": 99}))


def edited(checkout, bundle):
    checkout.edit("conformance/ops/dcnv2.py", "* -0.5", "* -0.25")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut_off, "corrupt or cut off"),
        (flipped, "corrupt or cut off"),
        (newer, "has format 99"),
        (edited, "out of date"),
    ],
)
def test_a_bad_bundle_is_refused_by_name(checkout, bundle, damage, message):
    damage(checkout, bundle)
    outcome = checkout.conformance("run", CASE, "--bundle", bundle)
    assert outcome.status == 2
    assert str(bundle) in outcome.output and message in outcome.output and "Traceback" not in outcome.output


def test_a_bundle_is_not_stretched_to_what_it_lacks(checkout, bundle):
    for option, message in (
        ("--seed=4", "seed 3"),
        ("--tier=nightly", "pr tier"),
        ("--case=*-batch2-*", "does not hold"),
    ):
        outcome = checkout.conformance("run", option, "--bundle", bundle)
        assert outcome.status == 2 and message in outcome.output


def test_a_sample_that_holds_only_zeros_is_inconclusive_and_says_that_it_is_a_sample(checkout):
    case = "--case=one_hot-long-int32-static-shape3-classes2503"
    assert checkout.conformance("bundle", "-o", "small.zip", case, "--sample=256").status == 0
    found = checkout.pytest(case, "-m", "convert", "--bundle=small.zip").of("convert")
    assert found.outcome == "inconclusive" and "--sample" in found.reason
