"""The trial of a mutant of a CUDA kernel."""

from collections.abc import Sequence
from typing import Any

from conformance.errors import Crash, Finding, NotRun
from conformance.mutate import probes
from conformance.mutate.checker import Checker
from conformance.mutate.kernel_usage import KernelUsage
from conformance.mutate.mutant import INVALID, NOT_RUN, OTHER_GPU, SURVIVED, UNSELECTED, Fate, Mutant
from conformance.mutate.survey import Survey, Surveyed
from conformance.mutate.trial import Batch, Trial
from conformance.stages.case_run import CaseRun
from conformance.targets.base import Built


class KernelTrial(Trial):
    _product = "machine code"

    def __init__(self, mutant: Mutant, survey: Survey, only_if_entered: bool, usage: KernelUsage) -> None:
        super().__init__(mutant, survey, only_if_entered)
        self._usage = usage

    def prepare(self, checker: Checker) -> Fate | None:
        self._cases = [each for each in self._usage.cases if self._usage.holding(self.mutant, each.kernels)]
        if not self._cases:
            return self._fate_without_cases(checker)
        kernels = self._usage.holding(self.mutant, self._cases[0].kernels)
        if isinstance(compiled := self._compile(checker, kernels, self._usage.architecture), Fate):
            return compiled
        if checker.machine.no_gpu:
            return Fate(NOT_RUN, checker.machine.no_gpu)
        for check in ("accuracy", "contract_gpu"):
            self.batches.extend(Batch([each], [check]) for each in self._cases)
        return None

    def _screen(self, checker: Checker, cases: Sequence[Surveyed]) -> Sequence[bool] | Fate:
        [case] = cases
        compiled = self._compile(checker, self._usage.holding(self.mutant, case.kernels), self._usage.architecture)
        return compiled if isinstance(compiled, Fate) else [compiled]

    def _case_run(self, checker: Checker, surveyed: Surveyed) -> CaseRun:
        assert surveyed.run
        return _PrebuiltRun(checker, surveyed.run)

    def _compile(self, checker: Checker, kernels: Sequence[Any], architecture: str) -> bool | Fate:
        """Return whether the mutant changes the kernels' machine code, or its fate if it does not compile."""
        checker.change = self._change
        try:
            return checker.call(probes.compiles_differently, kernels, architecture, self._change)
        except NotRun as reason:
            return Fate(NOT_RUN, str(reason))
        except Finding as finding:
            if finding.symptom == "error" and not isinstance(finding, Crash):
                return Fate(INVALID, finding.gist)
            return Fate(NOT_RUN, f"the compiler did not finish: {finding.gist}")

    def _fate_without_cases(self, checker: Checker) -> Fate:
        """Return the fate of a mutant that is in no kernel which a case launches on this GPU."""
        usage = self._usage
        if self._only_if_entered and not usage.is_in_use(self.mutant):
            return Fate(UNSELECTED)
        elsewhere = usage.on_other_gpu(checker, self.mutant)
        kernel = elsewhere.kernel or usage.any_compiling(self.mutant)
        architecture = elsewhere.architecture or usage.architecture
        if kernel and isinstance(compiled := self._compile(checker, [kernel], architecture), Fate):
            return compiled
        if checker.machine.no_gpu:
            return Fate(NOT_RUN, checker.machine.no_gpu)
        if elsewhere.kernel:
            return Fate(OTHER_GPU, f"the code is compiled for other GPUs, such as {architecture}, and not for this one")
        if elsewhere.doubt:
            return Fate(OTHER_GPU, f"no case compiles the code for this GPU, and {elsewhere.doubt}")
        if not usage.has_kernels_beside(self.mutant):
            return Fate(NOT_RUN, "no case launches a kernel of this folder through the suite's `Kernel`")
        return Fate(SURVIVED, "no case executes it")


class _PrebuiltRun(CaseRun):
    """A case with the graph and the plan of its unmutated run. Kernels are compiled at launch, and are in neither."""

    def __init__(self, checker: Checker, unmutated: CaseRun) -> None:
        super().__init__(checker, unmutated.target, unmutated.case, unmutated.reference)
        self._unmutated = unmutated

    @property
    def converted(self) -> bytes:
        return self._unmutated.converted

    @property
    def built(self) -> Built:
        return self._unmutated.built
