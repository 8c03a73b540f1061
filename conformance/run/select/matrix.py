"""Selects cases of the generated matrix."""

import ast
import difflib
import re
import shlex
from collections.abc import Container, Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from conformance import compiled, targets
from conformance.cases import catalog, covering
from conformance.cases.case import Case
from conformance.cases.graphs.subjects import Graph
from conformance.cases.models import Model
from conformance.cases.ops import OpSubject
from conformance.cases.record import MARKS, TIERS, Op
from conformance.checks import registry
from conformance.errors import BadInput
from conformance.explain import fixed_cases
from conformance.reference.bundle import Bundle
from conformance.results import known_failures
from conformance.results.runs import parse_shard
from conformance.run.select import graphs
from conformance.run.select.selection import Job, Search, Selection
from conformance.run.settings import Settings
from conformance.stages import plan_store
from conformance.system import outputs, paths
from conformance.targets.base import Target
from conformance.targets.builtin import Builtin


class MatrixSelection(Selection):
    def __init__(self, settings: Settings) -> None:
        super().__init__(settings)
        self.catalog = catalog.load(self.folders)
        self._fixed = list(
            fixed_cases.load([paths.FIXTURES / "regressions.yaml", *settings.matrix.regressions], self.catalog.ops)
        )
        self._check_mappings()
        if self.bundle:
            self._follow(self.bundle)
        self.jobs = [*self._jobs(), *self._graph_jobs()]
        if (
            registry.FUZZ in settings.pytest.markers
        ):  # the search is no part of the gate, so it runs only when it is named
            searched = [op for op in self.catalog.ops.values() if "model" not in op.marks]
            self.searches = [Search(target, op) for target in self.targets for op in searched]
        self.narrowing = _narrowing(settings)
        if folder := settings.matrix.keep_plans:
            kept = {folder / plan_store.file_of(job.target.name, job.case.id) for job in self.jobs}
            for path in filter(Path.exists, kept):
                outputs.claim([(path, plan_store.KIND)])
        if settings.matrix.resume:
            self._resume()

    def cases(self, target: Target, op: str) -> Iterator[Case]:
        """Yield the op's cases in all tiers."""
        mapping = _mapping(target, self.catalog.ops[op])
        routes = target.routes(self.catalog.ops[op])
        fixed = {each.id: each for each in self._fixed if isinstance(each, OpSubject) and each.name == op}
        for subject in (self.catalog.subjects(op) | fixed).values():
            for route in filter(subject.runs_on, routes):
                if route != "plugin" or not mapping or _is_claimed(subject, mapping):
                    yield Case(subject, route)

    def jobs_of(self, target: Target, case: Case) -> list[Job]:
        jobs = super().jobs_of(target, case)
        is_mapped = isinstance(case.subject, OpSubject) and _mapping(target, case.subject.op)
        if case.route == "plugin" and is_mapped and (not case.subject.invalid or case.subject.invalid.shapes):
            # Nothing of a compiled plugin runs in ONNX Runtime, and invalid shapes are the contract kit's to try.
            return [job for job in jobs if job.check != "convert"]
        return [job for job in jobs if job.check == "convert"] if case.subject.may_refuse else jobs

    def final_notes(self) -> list[str]:
        return [*self.notes, *self.stale_rules()]

    def stale_rules(self) -> Iterator[str]:
        """Yield a note for each known-failure rule that matches no case of the whole matrix, selected or not."""
        for rule in self.rules:
            if any(_kind(pattern) in (Model.name, Graph.name) for pattern in rule.cases):
                continue
            target = targets.find("builtin" if rule.target == known_failures.ANY else rule.target)(self.folders)
            if not any(rule.selects(case.id) for op in self._named_ops(rule.cases) for case in self.cases(target, op)):
                yield f"the known failure {rule.name} ({rule.where}) matches no case"

    def _check_mappings(self) -> None:
        """Refuse a mapping that no case could use, since the run would pass without ever calling its plugin."""
        for mapping in compiled.mappings(self.folders):
            ops = self.catalog.ops
            records = [ops[mapping.op]] if mapping.op in ops else [o for o in ops.values() if o.saved_as == mapping.op]
            if not records:
                close = difflib.get_close_matches(mapping.op, self.catalog.ops, 1)
                hint = f"did you mean {close[0]}?" if close else "write one in the folder's op.py"
                raise BadInput(f"{mapping.where}: there is no record of the op {mapping.op}; {hint}")
            for op in records:
                if unknown := [axis for axis in mapping.claimed_axes if axis not in op.axes]:
                    raise BadInput(f"{mapping.where}: {op.name} has no axis {unknown[0]}. It has: {', '.join(op.axes)}")

    def _follow(self, bundle: Bundle) -> None:
        """Take the tier, seed and shard from the bundle. Refuse settings that ask for what it does not hold."""
        manifest, settings = bundle.manifest, self.settings
        if TIERS.index(settings.matrix.tier or manifest.tier) > TIERS.index(manifest.tier):
            raise BadInput(f"{bundle.name} holds the {manifest.tier} tier, not {settings.matrix.tier}")
        if settings.tested.seed not in (None, manifest.seed):
            raise BadInput(f"{bundle.name} was made with seed {manifest.seed}, not {settings.tested.seed}")
        if manifest.shard and settings.matrix.shard not in (None, manifest.shard):
            raise BadInput(f"{bundle.name} holds shard {manifest.shard}, not {settings.matrix.shard}")
        self.tier = settings.matrix.tier or manifest.tier
        self.seed = manifest.seed
        self.shard = settings.matrix.shard or manifest.shard

    def _jobs(self) -> Iterator[Job]:
        records, patterns = self.catalog.ops, self.settings.matrix.cases
        ops = [op for op in self._named_ops(patterns) if self._may_select(records[op])]
        for op in ops:
            if not covering.is_current(records[op], self.catalog.locks[op]):
                folder = self.catalog.folder_of(records[op])
                command = shlex.join(["conformance", "lock", *(["--plugins", str(folder)] if folder else [])])
                self.notes.append(f"{self.catalog.locks[op]} is missing or out of date: run `{command}`")
            if self.bundle:
                self.bundle.check_dependencies(op, self.catalog.folder_of(records[op]))
        for pattern in patterns:
            if _kind(pattern) != Graph.name:
                self._require_match(pattern)
        not_in_bundle = set()
        for target in self.targets:
            for case in (case for op in ops for case in self.cases(target, op) if self._is_wanted(case)):
                if self.bundle is None or self.bundle.holds(case.subject):
                    yield from self.jobs_of(target, case)
                elif patterns:
                    raise BadInput(f"{self.bundle.name} does not hold {case.id}")
                else:
                    not_in_bundle.add(case.id)
        if self.bundle and not self.shard:
            held = set(map(_kind, self.bundle.manifest.definitions))
            if lacking := sorted(set(ops).intersection(re.findall(r"\w+", self.settings.pytest.markers)) - held):
                raise BadInput(f"{self.bundle.name} holds no case of {lacking[0]}")
        if self.bundle and not_in_bundle:
            self.notes.append(f"{len(not_in_bundle)} {self.tier} cases are not in {self.bundle.name}: left out")

    def _graph_jobs(self) -> Iterator[Job]:
        if not may_select(self.settings.pytest.markers, Graph.name, Graph.marks, self.catalog.ops):
            return
        fixed = {each.id: each for each in self._fixed if isinstance(each, Graph)}
        patterns = [pattern for pattern in self.settings.matrix.cases if _kind(pattern) == Graph.name]
        subjects = graphs.selected(self, self.catalog.ops, list(fixed.values()), patterns)
        for target in self.targets:
            for case in filter(self._is_wanted, map(Case, subjects)):
                yield from self.jobs_of(target, case)

    def _may_select(self, op: Op) -> bool:
        is_mapped = compiled.mapping_of(self.folders, op.name, op.saved_as) is not None
        return may_select(
            self.settings.pytest.markers, op.name, op.all_marks, self.catalog.ops, bool(op.routes or is_mapped)
        )

    def _is_wanted(self, case: Case) -> bool:
        if self.shard and not case.subject.in_shard(*parse_shard(self.shard)):
            return False
        if self.settings.matrix.cases:
            return any(_matches(pattern, case) for pattern in self.settings.matrix.cases)
        return case.subject.in_tier(self.tier)

    def _named_ops(self, patterns: Sequence[str]) -> list[str]:
        """Return the ops whose cases any of the patterns could match."""
        starts = list(map(_kind, patterns))
        matches_any_op = not starts or any(set(start) & set("*?[") for start in starts)
        return [op for op in self.catalog.ops if matches_any_op or op in starts]

    def _require_match(self, pattern: str) -> None:
        ops = self._named_ops([pattern])
        cases = [case for target in self.targets for op in ops for case in self.cases(target, op)]
        if not any(_matches(pattern, case) for case in cases):
            close = difflib.get_close_matches(pattern, [case.id for case in cases], 1)
            hint = f"did you mean {close[0]}?" if close else "`conformance list --tier nightly` shows them all"
            raise BadInput(f"there is no case {pattern}; {hint}")


def _is_claimed(subject: OpSubject, mapping: compiled.PluginMapping) -> bool:
    """A variant with its own function keeps only to the axis values that it states, so `claims` may read no other."""
    variant = subject.variant
    if variant and variant.call and variant.over is not None:
        stated = {"dtype", "dynamic", *variant.values, *variant.over}
        if not stated.issuperset(mapping.claimed_axes):
            return False
    return mapping.takes(subject.axes) and not subject.may_refuse


def _mapping(target: Target, op: Op) -> compiled.PluginMapping | None:
    return target.mapping_of(op) if isinstance(target, Builtin) else None


def may_select(expression: str, op: str, marks: Container[str], ops: Container[str], has_routes: bool = False) -> bool:
    """Return whether `-m expression` could select a case of `op`. If not, its cases need not be generated."""

    def value(node: ast.expr) -> bool | None:
        """Evaluate the expression for the op as a whole. None means that it depends on the case."""
        match node:
            case ast.Name(name) if name in ops or name == Graph.name:
                return name == op
            case ast.Name(name) if name == registry.FUZZ or (name in MARKS and name not in marks):
                return False
            case ast.Name("plugin" | "lowered" | "contract" | "contract_gpu") if not has_routes:
                return False
            case ast.UnaryOp(ast.Not(), operand):
                inner = value(operand)
                return None if inner is None else not inner
            case ast.BoolOp(kind, operands):
                decisive = isinstance(kind, ast.Or)  # one true operand decides `or`, and one false operand `and`
                values = [value(operand) for operand in operands]
                if decisive in values:
                    return decisive
                return None if None in values else not decisive
        return None

    try:
        return value(ast.parse(expression.strip(), mode="eval").body) is not False
    except SyntaxError:  # there is no expression, or pytest will report the mistake
        return True


def _kind(pattern: str) -> str:
    """Return the word with which a user's pattern starts: the name of an op, `model` or `graph`."""
    return pattern.partition("-")[0]


def _matches(pattern: str, case: Case) -> bool:
    return fnmatchcase(case.id, pattern) or pattern == case.subject.id


def _narrowing(settings: Settings) -> str:
    """Return the options that narrow the run. Histories compare this text, so its order must never change."""
    options = [("-m", settings.pytest.markers), ("-k", settings.pytest.keyword)]
    options += [("--case", pattern) for pattern in settings.matrix.cases]
    options += [("--deselect", prefix) for prefix in settings.pytest.deselect]
    if list(settings.tested.targets) != ["builtin"]:
        options += [("--target", name) for name in sorted(settings.tested.targets)]
    return shlex.join([*(word for option in options if option[1] for word in option), *settings.pytest.other_filters])
