import dataclasses
import itertools
import json

import pytest

from conformance.cases import covering
from conformance.cases.ops import subjects
from conformance.cases.record import label
from conformance.errors import BadInput
from conformance.ops import Fixed, op


def allowed(record, axes):
    """Every combination of labels on `axes` that some valid configuration has, found by brute force."""
    tied = sorted({axis for names, _ in record.rules for axis in names})
    valid = [
        row
        for labels in itertools.product(*(record.labels[axis] for axis in tied))
        if record.allows(covering.values_of(record, row := dict(zip(tied, labels, strict=True))))
    ]
    for group in axes:
        held = {tuple(row.get(axis) for axis in group) for row in valid}
        for part in held:
            choices = [[one] if one else record.labels[axis] for axis, one in zip(group, part, strict=True)]
            yield from (tuple(zip(group, labels, strict=True)) for labels in itertools.product(*choices))


def uncovered(record, lock, tiers, strength, dtype=None):
    rows = [row for row, tier in covering.rows(record, lock).items() if tier in tiers and dtype in (None, row[0])]
    have = {part for row in rows for part in itertools.combinations(zip(record.axes, row, strict=True), strength)}
    axes = [axis for axis in record.axes if not (dtype and axis == "dtype")]
    return set(allowed(record, itertools.combinations(axes, strength))) - have


@pytest.mark.parametrize(("tiers", "strength"), [(["smoke"], 1), (["smoke", "pr"], 2), (["smoke", "pr", "nightly"], 3)])
def test_each_tier_covers_what_it_promises(records, tiers, strength):
    for name, record in records.ops.items():
        assert record.only_fixed or not uncovered(record, records.locks[name], tiers, strength)


def test_pr_has_every_pair_in_every_dtype(records):
    for dtype in ("fp32", "tf32", "fp16", "bf16"):
        assert not uncovered(records.ops["dcnv2"], records.locks["dcnv2"], ["smoke", "pr"], 2, dtype)


def test_the_coverage_check_can_fail(records):
    assert uncovered(records.ops["dcnv2"], records.locks["dcnv2"], ["smoke"], 2)


def test_locks_are_current_and_ids_distinct(records):
    for name, record in records.ops.items():
        assert covering.is_current(record, records.locks[name]), "run `conformance lock`"
        assert len(list(subjects(record, records.locks[name]))) == len(records.subjects(name))


@pytest.mark.parametrize("position", [1, 99])
def test_adding_a_value_keeps_every_id_tier_and_definition(records, position):
    old, lock = records.ops["dcnv2"], records.locks["dcnv2"]
    kernels = list(old.axes["kernel"])
    kernels.insert(position, (2, 2))
    new = dataclasses.replace(old, axes={**old.axes, "kernel": kernels})
    grown = {config.id: config for config in subjects(new, lock)}
    for config in subjects(old, lock):
        assert grown[config.id].definition == config.definition
        assert grown[config.id].in_tier(config.tier)
    assert any("kernel2x2" in name and config.in_tier("pr") for name, config in grown.items())


def test_the_definition_follows_what_is_computed_and_not_comments(checkout):
    def definition():
        return json.loads(checkout.conformance("list", "--json", "--case=dcnv2-fp16-batch2-plugin").output)[0][
            "definition"
        ]

    before = definition()
    checkout.edit("conformance/ops/dcnv2.py", "    case.sums(terms)\n", "    case.sums(\n terms)  # a remark\n")
    assert definition() == before
    checkout.edit("conformance/ops/dcnv2.py", "< 0.25", "< 0.5")  # in a helper
    assert definition() != before


def test_shards_split_the_matrix(records):
    assert all(sum(each.in_shard(i, 3) for i in (1, 2, 3)) == 1 for each in records.subjects("dcnv2").values())


def test_labels():
    given = [("kernel", (1, 3)), ("mask", False), ("layout", "NHWC"), ("value", -1.5), ("dynamic", "")]
    assert [label(*each) for each in given] == ["kernel1x3", "nomask", "nhwc", "valuem1.5", "static"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"axes": {"a": [1, 1]}}, "own label"),
        ({"axes": {"input": [1]}}, "method"),
        ({"dtypes": ["int8"]}, "unknown dtype 'int8'"),
        ({"require": [lambda b: b]}, "unknown axis 'b'"),
        ({"fixed": [Fixed("x"), Fixed("x")]}, "share a name"),
    ],
)
def test_a_faulty_record_is_refused(arguments, message):
    with pytest.raises(BadInput, match=message):
        op("thing", **arguments)(lambda case: None)
