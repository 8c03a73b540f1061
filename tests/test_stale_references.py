"""A cached or bundled reference is never used after an edit to anything that it depends on."""

import subprocess

import pytest

CASE = "--plugins=mine", "--case=mine-fp32-static", "-m", "convert"
RECORD = """
    import ctypes
    from pathlib import Path

    from conformance.ops import op, paddle

    from . import helper
    from .deeper import nested

    HERE = Path(__file__).parent

    @op("mine", dtypes=["fp32"])
    def mine(case):
        factor = helper.FACTOR * nested.factor() * float((HERE / "data.txt").read_text())
        factor *= ctypes.CDLL(str(HERE / "../library.so")).factor()
        return paddle.abs(case.input("x", (3, 5)) * factor)
"""
# The converter is right only while all the factors are 1.
CONVERTER = """
    from conformance.convert.registry import converter

    @converter("scale")
    def scale(graph, node):
        return graph.term(node.inputs[0])
"""


def build_library(project, factor):
    command = ["cc", "-shared", "-x", "c", "-", "-o", project.path / "library.so"]
    subprocess.run(command, input=f"int factor() {{ return {factor}; }}", text=True, check=True)


EDITS = {
    "helper.py": lambda checkout: checkout.write("mine/helper.py", "FACTOR = 20"),
    "nested.py": lambda checkout: checkout.write("mine/deeper/nested.py", "def factor(): return 20"),
    "data.txt": lambda checkout: checkout.write("mine/data.txt", "2"),
    "library.so": lambda checkout: build_library(checkout, 2),
}


@pytest.fixture
def plugin(project):
    project.write("mine/op.py", RECORD)
    project.write("mine/convert.py", CONVERTER)
    project.write("mine/helper.py", "FACTOR = 1")
    project.write("mine/deeper/nested.py", "def factor(): return 1")
    project.write("mine/data.txt", "1")
    build_library(project, 1)
    assert project.conformance("bundle", *CASE, "-j1", "-o", "b.zip").status == 0  # which also fills the cache
    return project


@pytest.mark.parametrize("file", EDITS)
def test_an_edit_is_seen_by_the_cache_and_by_a_bundle(plugin, file):
    EDITS[file](plugin)
    assert plugin.pytest(*CASE).of("convert").symptom == "mismatch"
    bundled = plugin.conformance("run", *CASE, "--bundle=b.zip")
    assert bundled.status == 2 and "out of date" in bundled.output and file in bundled.output


def test_comments_and_the_code_under_test_do_not_count(plugin):
    plugin.write("mine/helper.py", '"""A docstring."""\nFACTOR = (1)  # and a comment')
    plugin.write("mine/convert.py", CONVERTER + "    OTHER = 1")
    plugin.write("mine/kernel.cu", "// new")
    plugin.write("paddle.py", "raise SystemExit('Paddle was imported')")
    assert plugin.pytest(*CASE).status == 0
    assert plugin.pytest(*CASE, "--bundle=b.zip").status == 0


@pytest.mark.parametrize(
    ("file", "old", "new"),
    [("setup.py", '"max": size + 3', '"max": size + 4'), ("values.py", "(mean, std)", "(mean, std * 2)")],
)
def test_an_edit_to_what_all_records_call_changes_the_definition(checkout, file, old, new):
    def definition():
        return checkout.conformance("list", "--json", "--case=dcnv2-fp16-wide_groups").output

    before = definition()
    checkout.edit(f"conformance/cases/{file}", old, new)
    assert '"definition"' in before and definition() != before
