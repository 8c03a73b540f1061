"""The suite's command-line options."""

import argparse
import os
import re
import shlex
from collections.abc import Iterable, Sequence
from pathlib import Path

from conformance.run.settings import OF_RUN, Settings, options_of, parsed

TEST_FILE = "test_cases.py"
_NODE_ID = re.compile(r"::test_\w+\[(?P<target>[^:]+):(?P<case>[^:]+):\w+\]$")


def joined(arguments: Iterable[str]) -> tuple[str, ...]:
    """Return the arguments, with each of our options and its value as one word, which pytest cannot take for a test."""
    with_value = {declared.name for _, declared in options_of(*OF_RUN) if declared.name != declared.flag}
    words: list[str] = []
    for word in map(str, arguments):
        if words and words[-1] in with_value and not word.startswith("-"):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return tuple(words)


def settings_from(option: argparse.Namespace, launcher: str = "pytest", arguments: Sequence[str] = ()) -> Settings:
    """Return the settings of a pytest run that was started as `launcher` with `arguments`."""
    values = parsed(option, *OF_RUN)
    node_ids = [word for word in getattr(option, "file_or_dir", None) or () if TEST_FILE in word and "::" in word]
    named = [_NODE_ID.search(node_id) for node_id in node_ids]
    if named and all(named) and "cases" not in values:  # a node id finds its case in any tier and on any target
        values["cases"] = [match["case"] for match in named if match]
        values.setdefault("targets", list(dict.fromkeys(match["target"] for match in named if match)))
    filters = [node_id.partition("::")[2] for node_id in node_ids]
    if getattr(option, "lf", False):
        filters.append("--lf")
    if getattr(option, "stepwise", False):
        filters.append("--sw")
    if (bundle := values.get("bundle_if_present")) and bundle.exists():
        values.setdefault("bundle", bundle)
    return Settings.of(
        pytest_junit=Path(os.path.expandvars(option.xmlpath)).expanduser() if vars(option).get("xmlpath") else None,
        markers=option.markexpr,
        keyword=option.keyword,
        deselect=option.deselect or (),
        other_filters=filters,
        launcher=launcher,
        command=f"{launcher} {shlex.join(arguments)}".strip(),
        **values,
    )
