"""The hooks that pytest loads in every project where paddle-trt-conformance is installed.

They stand outside the package, and import it only in a checkout: a project may have a `conformance` of its own.
"""

from collections.abc import Generator

import pytest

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


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    """Make `pytest --bundle /elsewhere/pr.zip` work in a checkout. Anywhere else, do nothing.

    Before pytest has read `conftest.py` it does not know our options, so it takes the existing path after one for a
    test path, and looks for its configuration there. It is then restarted with `--bundle=PATH`, which is safe.
    """
    invocation = early_config.invocation_params
    in_checkout = (invocation.dir / "paddle_trt_pytest.py").is_file()
    missed_configuration = early_config.inipath != invocation.dir / "pyproject.toml"
    if in_checkout and missed_configuration:
        from conformance.suite.options import joined

        if (arguments := joined(invocation.args)) != invocation.args:
            raise SystemExit(pytest.main(list(arguments), list(invocation.plugins or ())))
    return (yield)
