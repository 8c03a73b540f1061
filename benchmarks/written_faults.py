"""Runs the `pr` tier against converter faults that someone has written, as `conformance mutate` does with its own.

    python -m benchmarks.written_faults FAULTS.json [-j N]

The file is a list of objects. Each has a `name`, a `file` under conformance/convert, a text `old` that the file holds
once, and the text `new` that replaces it. A score counts only if the writer has not seen the records or the tests.
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from conformance.mutate import campaign
from conformance.mutate.choice import Choice, Options
from conformance.mutate.mutant import KILLED, Edit, Key, Mutant, SourceFile
from conformance.mutate.python_source import PythonSource


def mutant_of(fault: dict[str, str], file: SourceFile) -> Mutant:
    if file.text.count(fault["old"]) != 1:
        raise SystemExit(f"{file.name} does not hold this exactly once: {fault['old']}")
    start = file.text.index(fault["old"])
    edit = Edit(start, start + len(fault["old"]), fault["new"])
    # The edit may span several statements, so every case that enters its function is tried, or else every case.
    source = PythonSource(file.text)
    first = source.scope_of(edit._replace(start=start + len(fault["old"]) - len(fault["old"].lstrip())))
    last = source.scope_of(edit._replace(start=start + len(fault["old"].rstrip()) - 1))
    scope = first._replace(statement_lines=first.function_lines if first.function == last.function else range(0))
    return Mutant(file, edit, scope, Key(file.name, scope.function, fault["old"], fault["new"], 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("faults", type=Path)
    parser.add_argument("-j", "--jobs", type=int, default=1)
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        choice = Choice(Options(kinds=["converter"], jobs=given.jobs, state=Path(folder, "state.jsonl")))
        files = {file.name: file for file in choice.files}
        faults = json.loads(given.faults.read_text())
        names = {mutant_of(each, files[each["file"]]): each["name"] for each in faults if each["file"] in files}
        choice.candidates = list(names)
        fates = campaign.run(choice, lambda text: print(text, file=sys.stderr)).fates
    for mutant, fate in fates.items():
        print(f"{fate.outcome}: {names[mutant]}: {fate.case or fate.reason}" if fate else f"undecided: {names[mutant]}")
    for fault in (each for each in faults if each["file"] not in files):
        print(f"survived: {fault['name']}: no case of the matrix runs {fault['file']}")
    print(f"caught {sum(bool(fate and fate.outcome == KILLED) for fate in fates.values())} of {len(faults)}")


if __name__ == "__main__":
    main()
