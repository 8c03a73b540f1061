"""Makes `pytest --bundle /elsewhere/pr.zip` work in a checkout. Anywhere else, this plugin does nothing.

Before pytest has read `conftest.py` it does not know our options, so it takes the existing path after one for a test
path, and looks for its configuration there. Written as `--bundle=PATH`, the same option is safe.
"""

from collections.abc import Generator

import pytest

_PATH_OPTIONS = (
    *("--bundle", "--plugins", "--known-failures", "--results", "--report"),
    *("--baseline", "--accepted", "--keep-plans", "--old-plans"),
)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_load_initial_conftests(early_config: pytest.Config) -> Generator[None]:
    start = early_config.invocation_params
    joined: list[str] = []
    for word in start.args:
        if joined and joined[-1] in _PATH_OPTIONS and not word.startswith("-"):
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    in_checkout = (start.dir / "conformance" / "suite" / "rootdir.py").is_file()
    if in_checkout and len(joined) < len(start.args) and early_config.inipath != start.dir / "pyproject.toml":
        raise SystemExit(pytest.main(joined, list(start.plugins or ())))
    return (yield)
