"""Prints commands.md from the options themselves: `python .ci/write_commands.py > docs/commands.md`."""

import argparse
from collections.abc import Iterator

from conformance import cli
from conformance.run import settings


def section(parser: argparse.ArgumentParser, summary: str) -> Iterator[str]:
    if parser.prog.endswith(" run"):  # pytest declares these
        settings.add_options(parser.add_argument, *settings.OF_RUN)
    yield from (f"## {parser.prog}", "", f"{summary[0].upper()}{summary[1:]}. {parser.epilog or ''}".strip(), "")
    arguments = [
        each for each in parser._actions if not isinstance(each, argparse._HelpAction | argparse._SubParsersAction)
    ]
    if arguments:
        yield from ("| argument | meaning |", "| --- | --- |")
    for each in arguments:
        value = "" if each.nargs == 0 else each.metavar or " or ".join(each.choices or [each.dest.upper()])
        usage = f"{', '.join(each.option_strings)} {value}".strip()
        yield f"| `{usage}` | {((each.help or '') % vars(each)).replace('*', '`*`')} |"
    yield from [""] if arguments else ()
    yield from commands(parser)


def commands(parser: argparse.ArgumentParser) -> Iterator[str]:
    for group in (each for each in parser._actions if isinstance(each, argparse._SubParsersAction)):
        for command in group._choices_actions:
            yield from section(group.choices[command.dest], command.help or "")


print("# Commands\n")
print("The exit status is 0 for `passed` or `partial`, 1 for any other verdict, and 2 for bad usage or input.")
print("`.ci/write_commands.py` generates this page.\n")
print("\n".join(commands(cli.make_parser())).strip())
