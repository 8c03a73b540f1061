"""The list of checks, and the function that turns one check of one case into a result."""

import importlib
from collections import Counter
from collections.abc import Sequence

from conformance import compiled
from conformance.cases import catalog
from conformance.cases.ops import OpSubject
from conformance.checks.base import Check
from conformance.checks.result import Result
from conformance.errors import (
    BadInput,
    Death,
    FatalError,
    Finding,
    GpuLacksPrecision,
    InvalidProgram,
    NoLoweredForm,
    NotRun,
    Unsupported,
    fatal_if_storage,
)
from conformance.stages.case_run import CaseRun
from conformance.targets.builtin import Builtin

_MODULES = [
    "convert",
    "build",
    "accuracy",
    "serialization",
    "latency",
    "contract",
    "contract_gpu",
    "engine_cache",
    "engine_isolation",
    "engine_memory",
    "old_plan",
    "layers",
]
"""Each of these modules of this package defines a `CHECK`. They run, and are reported, in this order."""

CHECKS: dict[str, Check] = {
    check.name: check for check in (importlib.import_module(f"{__package__}.{name}").CHECK for name in _MODULES)
}
FUZZ = "fuzz"
"""The name under which a search is recorded. It is not a check of one case: it draws cases and runs their checks."""
NAMES = (*CHECKS, FUZZ)


def position(name: str) -> int:
    """Return the check's place in reports. A check that only another release knows comes last."""
    return NAMES.index(name) if name in NAMES else len(NAMES)


def needs_gpu(name: str) -> bool:
    """Return whether `--require-gpu` demands the check. One that an option turns on may lack other things too."""
    return name in CHECKS and CHECKS[name].needs == "gpu" and not CHECKS[name].option


def perform(run: CaseRun, check: str) -> Result:
    """Run one check and return its result. Only a `FatalError` is raised."""
    result = Result.of(run.case, run.target.name, check)
    try:
        try:
            CHECKS[check].function(run, result)
        except Death as death:
            run.excuse(death)
            raise
        if CHECKS[check].needs != "cpu" and run.fallbacks:
            result.outcome = "unsupported"
            result.reason = f"nothing is wrong, but these ops fell back to Paddle: {_counted(run.fallbacks)}"
    except FatalError:
        raise
    except OSError as error:
        raise fatal_if_storage(error) or FatalError(str(error)) from error
    except Finding as finding:
        result.fail(finding.symptom, finding.message)
    except BadInput as error:  # for example, a record whose fill function gives the wrong shape
        result.fail("error", str(error))
    except (InvalidProgram, Unsupported) as refusal:
        if isinstance(refusal, InvalidProgram) or _must_be_supported(run):
            result.fail("refused", f"a valid case was refused: {refusal}")
        else:
            result.outcome = "unsupported"
            result.reason = str(refusal)
    except NotRun as lack:
        result.outcome = "not-run"
        result.reason = str(lack)
        result.gpu_lacks_precision = isinstance(lack, GpuLacksPrecision) or None
        has_users_folders = any(folder.is_users for folder in run.target.folders)
        if isinstance(lack, NoLoweredForm) and _must_be_supported(run) and not has_users_folders:
            result.fail("error", str(lack))
    return result


def _must_be_supported(run: CaseRun) -> bool:
    """Our own converters claim every case of our own records, so for them a refusal is a regression."""
    is_ours = isinstance(subject := run.case.subject, OpSubject) and catalog.is_builtin(subject.op)
    may_be_mapped = run.case.route == "plugin" and compiled.mappings(run.target.folders)
    return run.target.name == Builtin.name and is_ours and not may_be_mapped


def _counted(kinds: Sequence[str]) -> str:
    return ", ".join(f"{kind} ({count})" if count > 1 else kind for kind, count in Counter(kinds).items())
