"""From options to the list of checks to run. It imports neither Paddle nor TensorRT."""

import argparse
import ast
import difflib
import shlex
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from conformance import catalog, folders, paths, targets
from conformance.errors import BadInput
from conformance.matrix import covering
from conformance.matrix.case import Case, Config
from conformance.matrix.record import MARKS, TIERS, Op
from conformance.reference.bundle import Bundle
from conformance.results import files, found, known
from conformance.results.files import Run, parse_shard
from conformance.targets.base import CONTRACT, CONTRACT_GPU, ENGINE_CHECKS, FUZZ, OLD_PLAN, Target


@dataclass(frozen=True)
class Job:
    """One pytest item."""

    target: Target
    case: Case
    check: str

    @property
    def id(self) -> str:
        return f"{self.target.name}:{self.case.id}:{self.check}"

    @property
    def markers(self) -> list[str]:
        """`-m contract` selects both halves of the kit."""
        return sorted({*self.case.markers, self.check, CONTRACT if self.check == CONTRACT_GPU else self.check})


@dataclass(frozen=True)
class Search:
    """One pytest item of `-m fuzz`."""

    target: Target
    op: Op

    @property
    def id(self) -> str:
        return f"{self.target.name}:{self.op.name}"

    @property
    def markers(self) -> list[str]:
        return [self.op.name, FUZZ]


class Selection:
    def __init__(self, option: argparse.Namespace) -> None:
        self.folders = folders.discover(option.plugin_folders)
        self.catalog = catalog.load(self.folders)
        self.targets = [
            targets.find(name)(self.folders, option.hosted, option.paddle_python, option.engine_cache)
            for name in dict.fromkeys(option.target or ["builtin"])
        ]
        for target in self.targets:
            target.version()  # a wrong --paddle-python shows now
        self.rules = known.load([paths.FIXTURES / "known-failures.yaml", *option.known_failures], targets.names())
        self._found: dict[str, dict[str, Config]] = {}
        for config in found.load([paths.FIXTURES / "regressions.yaml", *option.regressions], self.catalog.ops):
            self._found.setdefault(config.op.name, {})[config.id] = config
        self.bundle = Bundle(option.bundle) if option.bundle else None
        self.tier: str = option.tier or "pr"
        self.seed: int = option.seed or 0
        self.shard: str | None = option.shard
        self.notes: list[str] = []
        if self.bundle:
            self._follow(self.bundle, option)
        self._patterns: list[str] = option.case or []
        self._expression: str = option.markexpr
        self._old_plans = bool(option.old_plans)
        self.jobs = list(self._jobs())
        # The search stays outside the gate: it runs only where it is asked for by name.
        searched = [op for op in self.catalog.ops.values() if "model" not in op.marks and FUZZ in self._expression]
        self.searches = [Search(target, op) for target in self.targets for op in searched]
        given = [("-m", option.markexpr), ("-k", option.keyword), *(("--case", each) for each in self._patterns)]
        given += [("--deselect", each) for each in option.deselect or ()]
        given += [("--target", name) for name in sorted(option.target or ()) if option.target != ["builtin"]]
        self.narrowing = shlex.join(word for pair in given if pair[1] for word in pair)
        self.earlier = self._resume(option.results) if option.resume else None

    def cases(self, target: Target, op: str) -> Iterator[Case]:
        """In all tiers."""
        for config in (self.catalog.configs(op) | self._found.get(op, {})).values():
            for route in target.routes(config.op):
                yield Case(config, route)

    def stale_rules(self) -> Iterator[str]:
        """Rules are held against the whole matrix, so that a narrow run does not make them look stale."""
        for rule in self.rules:
            target = targets.find("builtin" if rule.target == known.ANY else rule.target)(self.folders)
            if not any(rule.selects(case.id) for op in self._named_ops(rule.cases) for case in self.cases(target, op)):
                yield f"the known failure {rule.name} ({rule.where}) matches no case"

    def _resume(self, path: Path | None) -> Run | None:
        """Leave out the checks that the file holds. With no file yet, the run just starts."""
        if path is None:
            raise BadInput("--resume needs --results FILE")
        if not path.is_file() or not path.stat().st_size:
            return None
        run = files.read(path)
        for name, ours in {
            "tier": self.tier,
            "seed": self.seed,
            "shard": self.shard,
            "selection": self.narrowing,
        }.items():
            if (theirs := getattr(run, name)) != ours:
                raise BadInput(f"{path} cannot be resumed: its {name} is {theirs!r}, and this run's is {ours!r}")
        for job in self.jobs:
            key = job.case.id, job.target.name, job.check
            if key in run.results and run.results[key].definition != job.case.config.definition:
                del run.results[key]
        self.jobs = [job for job in self.jobs if (job.case.id, job.target.name, job.check) not in run.results]
        self.searches = [s for s in self.searches if (f"{s.op.name}-search", s.target.name, FUZZ) not in run.results]
        return run

    def _follow(self, bundle: Bundle, option: argparse.Namespace) -> None:
        held = bundle.manifest
        if TIERS.index(option.tier or held.tier) > TIERS.index(held.tier):
            raise BadInput(f"{bundle.name} holds the {held.tier} tier, not {option.tier}")
        if option.seed not in (None, held.seed):
            raise BadInput(f"{bundle.name} was made with seed {held.seed}, not {option.seed}")
        if held.shard and option.shard not in (None, held.shard):
            raise BadInput(f"{bundle.name} holds shard {held.shard}, not {option.shard}")
        self.tier, self.seed, self.shard = option.tier or held.tier, held.seed, option.shard or held.shard

    def _jobs(self) -> Iterator[Job]:
        records = self.catalog.ops
        ops = [op for op in self._named_ops(self._patterns) if _may_select(self._expression, records[op], records)]
        for op in ops:
            if not covering.is_current(self.catalog.ops[op], self.catalog.locks[op]):
                self.notes.append(f"{self.catalog.locks[op]} is out of date: run `conformance lock`")
        for pattern in self._patterns:
            self._check_pattern(pattern)
        lacking = set()
        for target in self.targets:
            for case in (case for op in ops for case in self.cases(target, op) if self._wanted(case)):
                if self.bundle and not self.bundle.holds(case.config):
                    if self._patterns:
                        raise BadInput(f"{self.bundle.name} does not hold {case.id}")
                    lacking.add(case.id)
                    continue
                yield from (Job(target, case, check) for check in self._checks(target, case))
        if self.bundle and lacking:
            self.notes.append(f"{len(lacking)} {self.tier} cases are not in {self.bundle.name}: left out")

    def _checks(self, target: Target, case: Case) -> list[str]:
        config, has_plugin = case.config, case.route == "plugin"
        if config.invalid:
            return ["convert"] + [CONTRACT] * (has_plugin and bool(config.invalid.shapes))
        # An old plan is read first, so that `--keep-plans` may name the same folder.
        checks = [OLD_PLAN] * (self._old_plans and "serialization" in target.checks)
        checks += [check for check in target.checks if check != "latency" or config.timed]
        if has_plugin and "engine_op" in config.op.marks:
            return [*checks, *ENGINE_CHECKS[: 3 if config.timed else 2]]
        return checks + [CONTRACT, CONTRACT_GPU] * (has_plugin and "model" not in config.op.marks)

    def _wanted(self, case: Case) -> bool:
        if self.shard and not case.config.in_shard(*parse_shard(self.shard)):
            return False
        return (
            any(_names(pattern, case) for pattern in self._patterns)
            if self._patterns
            else case.config.in_tier(self.tier)
        )

    def _named_ops(self, patterns: Sequence[str]) -> list[str]:
        """The ops whose ids any of the patterns could match. An id starts with its op."""
        starts = [pattern.partition("-")[0] for pattern in patterns]
        everything = not starts or any(set(start) & set("*?[") for start in starts)
        return [op for op in self.catalog.ops if everything or op in starts]

    def _check_pattern(self, pattern: str) -> None:
        cases = [case for t in self.targets for op in self._named_ops([pattern]) for case in self.cases(t, op)]
        if not any(_names(pattern, case) for case in cases):
            close = difflib.get_close_matches(pattern, [case.id for case in cases], 1)
            hint = f"did you mean {close[0]}?" if close else "`conformance list --tier nightly` shows them all"
            raise BadInput(f"there is no case {pattern}; {hint}")


def _names(pattern: str, case: Case) -> bool:
    return fnmatchcase(case.id, pattern) or pattern == case.config.id


def _may_select(expression: str, op: Op, ops: Container[str]) -> bool:
    """Whether `-m expression` could select a case of `op`. If not, its items need not be made."""

    def value(node: ast.expr) -> bool | None:
        match node:
            case ast.Name(name) if name in ops:
                return name == op.name
            case ast.Name(name) if name == FUZZ or (name in MARKS and name not in op.marks):
                return False
            case ast.Name("plugin" | "lowered" | "contract" | "contract_gpu") if not op.routes:
                return False
            case ast.UnaryOp(ast.Not(), operand):
                return None if (inner := value(operand)) is None else not inner
            case ast.BoolOp(kind, operands):
                decisive, values = isinstance(kind, ast.Or), [value(each) for each in operands]
                return decisive if decisive in values else None if None in values else not decisive
        return None

    try:
        return value(ast.parse(expression.strip(), mode="eval").body) is not False
    except SyntaxError:  # no expression, or one that pytest will have its own words for
        return True
