"""The hooks that pytest loads in every project where paddle-trt-conformance is installed.

They stand outside the package and import none of it, since a project may have a package `conformance` of its own.
"""

from collections.abc import Generator, Iterable

import pytest

_PATH_OPTIONS = (
    "--bundle",
    "--plugins",
    "--plugin-library",
    "--custom-ops",
    "--known-failures",
    "--results",
    "--report",
    "--baseline",
    "--accepted",
    "--keep-plans",
    "--old-plans",
    "--regressions",
    "--paddle-python",
    "--engine-cache",
    "--timing-cache",
    "--junit",
    "--markdown",
)
_reasons_to_skip: list[str] = []


def skip_when_done(reason: str) -> None:
    """Let the present test run on, and show it as skipped unless it then fails."""
    _reasons_to_skip.append(reason)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup() -> None:
    _reasons_to_skip.clear()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if _reasons_to_skip and report.when == "call" and report.passed and not hasattr(report, "wasxfail"):
        report.outcome = "skipped"
        report.longrepr = str(item.path), (item.location[1] or 0) + 1, f"Skipped: {_reasons_to_skip[0]}"
    return report


def joined(arguments: Iterable[str]) -> tuple[str, ...]:
    """Return the arguments, with each of our path options and its value joined into one word."""
    words: list[str] = []
    for word in map(str, arguments):
        if words and words[-1] in _PATH_OPTIONS and not word.startswith("-"):
            words[-1] += f"={word}"
        else:
            words.append(word)
    return tuple(words)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    """Make `pytest --bundle /elsewhere/pr.zip` work in a checkout. Anywhere else, do nothing.

    Before pytest has read `conftest.py` it does not know our options, so it takes the existing path after one for a
    test path, and looks for its configuration there. It is then restarted with `--bundle=PATH`, which is safe.
    """
    invocation = early_config.invocation_params
    in_checkout = (invocation.dir / "paddle_trt_pytest.py").is_file()
    missed_configuration = early_config.inipath != invocation.dir / "pyproject.toml"
    arguments = joined(invocation.args)
    if in_checkout and missed_configuration and arguments != invocation.args:
        raise SystemExit(pytest.main(list(arguments), list(invocation.plugins or ())))
    return (yield)
