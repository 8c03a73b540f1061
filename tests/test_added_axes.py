"""A record that gains an axis keeps the ids and the definitions of the cases that it had."""

import shutil
import textwrap
from pathlib import Path

import pytest

from conformance.cases import catalog, covering
from conformance.explain import fixed_cases
from conformance.system import folders

RELEASED_LERP = Path(__file__).with_name("released") / "examples" / "lerp"
AXES = '"share": [0.25, -1.5], '


def edited(folder, name, *edits):
    """Return a copy of the plugin folder with text replaced in its record."""
    copy = Path(shutil.copytree(folder, folder.parent / name))
    text = (copy / "op.py").read_text()
    for old, new in edits:
        assert old in text
        text = text.replace(old, new)
    (copy / "op.py").write_text(text)
    return copy


def load(folder):
    return catalog.load(folders.discover([folder]))


def definitions(folder, op="lerp"):
    return {name: config.definition for name, config in load(folder).subjects(op).items()}


def lock(folder, op="lerp"):
    records = load(folder)
    covering.write(records.ops[op], records.locks[op])


@pytest.fixture
def lerp(tmp_path):
    return Path(shutil.copytree(RELEASED_LERP, tmp_path / "lerp"))


@pytest.mark.parametrize(
    ("axis", "old", "new"),
    [
        ('"rows": [3, 5], ', "2), 3, 4,", "2), case.rows, 4,"),
        ('"mode": ["plain", "zero"], ', "    shape =", '    if case.mode == "zero":\n        return op\n    shape ='),
        ('"named": [False, True], ', "case.share)", 'case.share, **({"name": "y"} if case.named else {}))'),
    ],
    ids=["a constant becomes an axis", "a branch", "an optional argument"],
)
def test_old_cases_stay_before_and_after_locking(lerp, axis, old, new):
    grown = edited(lerp, "grown", (AXES, axis + AXES), (old, new))
    before, after = definitions(lerp), definitions(grown)
    assert before.items() < after.items()
    assert len(set(after.values())) == len(after)
    lock(grown)
    assert definitions(edited(grown, "locked")) == after


def test_a_second_axis_keeps_the_cases_of_the_first(lerp):
    once = edited(lerp, "once", (AXES, '"rows": [3, 5], ' + AXES), ("2), 3, 4,", "2), case.rows, 4,"))
    lock(once)
    twice = edited(once, "twice", (AXES, '"columns": [4, 1], ' + AXES), ("rows, 4,", "rows, case.columns,"))
    assert any("rows5" in name for name in definitions(once))
    assert definitions(once).items() < definitions(twice).items()


def test_a_first_value_that_changes_the_old_cases_restarts_their_history(lerp):
    grown = edited(lerp, "grown", (AXES, '"rows": [5, 3], ' + AXES), ("2), 3, 4,", "2), case.rows, 4,"))
    before, after = definitions(lerp), definitions(grown)
    assert all(after[name] != definition for name, definition in before.items())


def test_an_edit_to_the_new_branch_restarts_only_the_new_cases(lerp):
    grown = edited(
        lerp, "grown", (AXES, '"wide": [False, True], ' + AXES), ("2), 3, 4,", "2), 9 if case.wide else 3, 4,")
    )
    before, after = definitions(grown), definitions(edited(grown, "again", ("9 if", "8 if")))
    changed = {name for name in before if before[name] != after[name]}
    assert changed and changed == {name for name in before if "-wide" in name}


def test_a_pointwise_record_gains_an_argument(tmp_path):
    (folder := tmp_path / "shrink").mkdir()
    record = """
        from conformance.ops import F
        from conformance.ops.families import unary

        shrink = unary("shrink", lambda x: F.softshrink(x, 0.5))
        """
    (folder / "op.py").write_text(textwrap.dedent(record))
    lock(folder, "shrink")
    grown = edited(folder, "grown", ("x: F.softshrink(x, 0.5)", 'x, cut: F.softshrink(x, cut), {"cut": [0.5, 2.0]}'))
    assert definitions(folder, "shrink").items() < definitions(grown, "shrink").items()


def test_a_case_from_a_regressions_file_keeps_its_id(lerp, tmp_path):
    (tmp_path / "cases.yaml").write_text("format: 1\ncases: [{op: lerp, values: {width: 9}}]\n")
    grown = edited(lerp, "grown", (AXES, '"rows": [3, 5], ' + AXES), ("2), 3, 4,", "2), case.rows, 4,"))
    [before], [after] = (fixed_cases.load([tmp_path / "cases.yaml"], load(each).ops) for each in (lerp, grown))
    assert (before.id, before.definition) == (after.id, after.definition)
