"""Where the names of release 0.1.0 are now."""

_ADAPTERS = "compat.adapters"
_RECORDS = ("Key", "OUTCOMES", "fresh_id", "is_generated", "parse_shard", "timestamp")
_CHECK_NAMES: tuple[str, ...] = ("ALL_CHECKS", "ALONE_CHECKS", "ENGINE_CHECKS", "GPU_CHECKS")
_CHECK_NAMES += ("OLD_PLAN", "CONTRACT", "CONTRACT_GPU", "FUZZ")
_STEPS = ("convert", "build", "accuracy", "old_plan", "latency", "contract", "contract_gpu")
_ENGINE_STEPS = ("engine_cache", "engine_isolation", "engine_memory")

MOVED: dict[str, dict[str, str]] = {
    "conformance.checks.compare": {"*": "oracle.compare"},
    "conformance.checks.engines": {name: f"checks.{name}" for name in _ENGINE_STEPS},
    "conformance.checks.lab": {"Lab": _ADAPTERS},
    "conformance.checks.reload": {"serialization": "checks.serialization"},
    "conformance.checks.remote": {
        "*": "checks.in_worker",
        "run_unless_refused": "checks.old_plan",
        "reload_twice": "checks.serialization",
        "prepare_timers": "checks.latency",
        "read_timers": "checks.latency",
    },
    "conformance.checks.reproduction": {"*": "diagnose.reproduction"},
    "conformance.checks.shelf": {
        "*": "checks.plan_store",
        "Kept": "checks.plan_store:KeptPlan",
        "Shelf": "checks.plan_store:PlanStore",
    },
    "conformance.checks.steps": {
        **{name: f"checks.{name}" for name in (*_STEPS, "serialization")},
        "REBUILDS": "checks.latency",
        "perform": "checks.registry",
        "STEPS": _ADAPTERS,
        "judge": _ADAPTERS,
    },
    "conformance.checks.trial": {"Trial": _ADAPTERS, "source_of": "checks.case_run", "conversion": "session.bundling"},
    "conformance.convert.program": {"*": "program.model"},
    "conformance.errors": {"Verdict": "errors:CheckError"},
    "conformance.models": {},
    "conformance.models.blame": {"Blame": _ADAPTERS, "blame": _ADAPTERS},
    "conformance.models.cases": {"*": "matrix.programs", "config_of": _ADAPTERS, "answered": _ADAPTERS},
    "conformance.models.inputs": {"*": "matrix.inputs"},
    "conformance.models.saved": {"*": "program.saved"},
    "conformance.reference.budget": {
        "*": "oracle.budget",
        "JUMP_SHAKE": "oracle.budget:DISCONTINUITY_PROBE",
        "measure": "oracle.sensitivity",
        "change": "oracle.sensitivity",
        "measure_jumps": "oracle.sensitivity:measure_discontinuous",
        "bias": "oracle.whole",
        "leaning": "oracle.whole:gain_and_shift",
    },
    "conformance.reference.compute": {"SHAKES": "reference.compute:PERTURBED_RUNS"},
    "conformance.reference.deep": {
        "SHAKES": "reference.deep:PERTURBED_RUNS",
        "MOST_SHAKES": "reference.deep:PERTURBED_RUNS",
    },
    "conformance.reference.flow": {"Flow": _ADAPTERS, "named": _ADAPTERS},
    "conformance.reference.invalid": {"spoil": "reference.invalid:corrupt"},
    "conformance.reference.pir": {"*": "program.pir"},
    "conformance.results.causes": {"*": "diagnose.causes"},
    "conformance.results.files": dict.fromkeys(_RECORDS, "results.records"),
    "conformance.results.found": {"*": "session.fixed_cases"},
    "conformance.results.known": {"*": "session.known_failures"},
    "conformance.runtime.cuda": dict.fromkeys(("Gpu", "gpus"), "runtime.driver"),
    "conformance.runtime.host": {"LAUNCHED": "runtime.cuda:LAUNCHED_DTYPES"},
    "conformance.suite.bench": {"LAUNCHER": "suite.plugin", "Bench": "compat.suite", "command": "compat.suite"},
    "conformance.suite.search": {"*": "diagnose.search"},
    "conformance.suite.selection": {
        "*": "session.selection",
        "Selection": "compat.suite",
        "_may_select": "session.matrix_selection:may_select",
    },
    "conformance.targets.base": dict.fromkeys(_CHECK_NAMES, _ADAPTERS),
}
"""For each old module, the new home of each old name: a module under `conformance`, and `:name` if it was renamed.

`*` gives the home of all its other names.
"""

_TAKES_A_CASE_RUN = (
    *(f"checks.{name}:{name}" for name in (*_STEPS, *_ENGINE_STEPS, "serialization")),
    *("checks.registry:perform", "diagnose.reproduction:export", "session.bundling:conversion"),
)

RENAMED_ARGUMENTS: dict[str, dict[str, str]] = {
    **{function: {"trial": "run"} for function in _TAKES_A_CASE_RUN},
    "oracle.sensitivity:measure": {"shaken": "perturbed"},
    "oracle.sensitivity:change": {"shaken": "perturbed"},
}
"""For each function, the new name of each argument that was renamed."""
