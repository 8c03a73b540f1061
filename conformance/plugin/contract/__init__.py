"""The contract kit: rules that any plugin must keep, tried on the cases of its op. docs/plugins.md has the list."""

from collections.abc import Callable, Iterable

from conformance.errors import Crash, FatalError, Finding, NotRun, Unsupported
from conformance.system import serving

RULES = {
    "required-methods": "it has every method that TensorRT requires",
    "return-types": "the calls of a build and a load succeed, and return what TensorRT can use",
    "offers-dtype": "it offers linear tensors in the dtype of each of its cases",
    "output-dtype": "its float outputs have the dtype of its first input",
    "constrains-outputs": "it accepts no other dtype for an output",
    "shape-functions": "output_shapes agrees with get_output_shapes",
    "refuses-shapes": "on_shape_change refuses inputs that do not fit together",
    "round-trip": "saved and loaded, twice over, it is the same plugin",
    "damaged-payload": "a cut-off or altered payload is refused",
    "new-process": "it loads in a process that has only imported its plugin.py",
    "clone": "each clone stands alone",
    "memory": "it writes only to its outputs and the workspace that it asked for",
    "stream": "all its work is on the stream that it is given",
    "capture": "it can be captured in a CUDA graph",
    "shape-state": "no run depends on the shapes of earlier ones",
    "formats": "it implements every format that it offers",
    "tactics": "it implements every tactic that it offers",
}


class Broken(Exception):
    """Raised by a rule's check. The message says what the plugin did."""


class NothingToTry(NotRun):
    """No rule is broken, but the case gives one of them nothing to test."""


def describe(rule: str, seen: object) -> str:
    return f"broken rule {rule} ({RULES[rule]}): {seen}"


def broken_by_crash(progress: tuple[str, list[str]] | None, finding: Finding) -> list[str]:
    """Describe the rules that are broken, given the `progress` of a worker that died or hung in `try_rules`."""
    if progress is None or finding.symptom not in ("abort", "hang"):
        raise finding
    rule, earlier = progress
    return [*earlier, describe(rule, finding)]


def try_rules(checks: Iterable[Callable[[], None]]) -> list[str]:
    """Run every check, and describe each rule that is broken. A check's function is named for its rule.

    A plugin that raises during a check breaks that rule. If no rule is broken but one could not be tried, the reason
    is raised.
    """
    broken: list[str] = []
    not_tried: list[Exception] = []
    for check in checks:
        rule = check.__name__.replace("_", "-")
        serving.report_progress((rule, broken))
        try:
            check()
        except FatalError:
            raise
        except (NotRun, Unsupported) as error:
            not_tried.append(error)
        except (Broken, Finding) as error:
            broken.append(describe(rule, error))
        except Exception as error:
            broken.append(describe(rule, Crash.from_exception(error)))
    serving.report_progress(None)
    if not_tried and not broken:
        raise not_tried[0]
    return broken
