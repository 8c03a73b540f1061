"""Makes `pytest --bundle /elsewhere/pr.zip` work in a checkout. Anywhere else, this plugin does nothing.

Before pytest has read `conftest.py` it does not know our options, so it takes the existing path after one for a test
path, and looks for its configuration there. Written as `--bundle=PATH`, the same option is safe.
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
    """Restart pytest with joined options, if it missed the checkout's configuration because of a path option."""
    invocation = early_config.invocation_params
    in_checkout = (invocation.dir / "conformance" / "suite" / "rootdir.py").is_file()
    missed_configuration = early_config.inipath != invocation.dir / "pyproject.toml"
    arguments = joined(invocation.args)
    if in_checkout and missed_configuration and arguments != invocation.args:
        raise SystemExit(pytest.main(list(arguments), list(invocation.plugins or ())))
    return (yield)
