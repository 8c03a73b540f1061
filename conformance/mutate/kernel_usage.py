"""Works out which compiled kernels hold a given place in a CUDA file, on this GPU and on others.

One file is compiled in many variants, and `#if` leaves parts of it out of each. The compiler itself says which.
"""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from conformance.errors import CheckError, FatalError
from conformance.mutate import probes
from conformance.mutate.checker import Checker
from conformance.mutate.cuda_source import CudaSource, marked_regions
from conformance.mutate.mutant import Mutant, SourceFile
from conformance.mutate.survey import Survey, Surveyed
from conformance.plugin.kernels import COMPILE_ONLY_DEVICE, Device, Kernel
from conformance.run.schedule import Pool

_GPUS = (
    COMPILE_ONLY_DEVICE,
    Device((7, 5), 40, 64 << 10),
    Device((12, 0), 170, 99 << 10),
    Device((9, 0), 132, 227 << 10),
)
"""An A100, a T4, an RTX 5090 and an H100: the GPUs for which code is looked for if this one does not compile it."""

Region = tuple[Path, int]


class Elsewhere(NamedTuple):
    kernel: Kernel | None = None
    """A kernel that holds the place on another GPU."""
    architecture: str = ""
    doubt: str | None = None
    """If there is none, why the search may have missed one."""


class KernelUsage:
    def __init__(
        self, files: Sequence[SourceFile], survey: Survey, pool: Pool[Checker], progress: Callable[[str], None]
    ) -> None:
        machine = pool.lanes[0].machine
        self._capability = machine.capability if machine.capability and not machine.no_gpu else _GPUS[0].capability
        self.architecture = Device(self._capability, 0, 0).architecture
        self._sources = {file.path: CudaSource(file.text) for file in files}
        self._marked = {path: source.with_markers(label) for label, (path, source) in enumerate(self._sources.items())}
        self.cases = _most_novel_first([each for each in survey.cases if each.kernels])
        """The cases that launch kernels, in the order in which mutants try them."""
        self._kernels = list(dict.fromkeys(kernel for each in self.cases for kernel in each.kernels))
        self._regions: dict[tuple[Kernel, str], set[Region]] = {}
        self._launches: dict[tuple[Surveyed, Device], tuple[list[Kernel], str | None]] = {}
        status = "preprocessed {} of {} kernels".format
        find = functools.partial(self._find_regions, architecture=self.architecture)
        list(pool.map(find, self._kernels, lambda: progress(status(len(self._regions), len(self._kernels)))))

    def holding(self, mutant: Mutant, kernels: Sequence[Kernel], architecture: str | None = None) -> list[Kernel]:
        """Return those of the kernels that may execute the mutant."""
        region = self._region_of(mutant)
        compiling = [kernel for kernel in kernels if region in self._regions[kernel, architecture or self.architecture]]
        return [kernel for kernel in compiling if not self._is_in_other_kernel(mutant, kernel)]

    def any_compiling(self, mutant: Mutant) -> Kernel | None:
        """Return a kernel with which the mutant's code is compiled on this GPU, even if it is not executed."""
        region = self._region_of(mutant)
        return next((kernel for kernel in self._kernels if region in self._regions[kernel, self.architecture]), None)

    def is_in_use(self, mutant: Mutant) -> bool:
        """Return whether a launched kernel includes the mutant's file, and the mutant is not in another kernel."""
        start = mutant.file.path, 0
        including = [kernel for kernel in self._kernels if start in self._regions[kernel, self.architecture]]
        return any(not self._is_in_other_kernel(mutant, kernel) for kernel in including)

    def has_kernels_beside(self, mutant: Mutant) -> bool:
        return any(_are_neighbours(mutant, kernel) for kernel in self._kernels)

    def on_other_gpu(self, checker: Checker, mutant: Mutant) -> Elsewhere:
        """Look for a case that would launch the mutant on another GPU."""
        doubt = None
        devices = [device for device in _GPUS if device.capability != self._capability]
        for each in (each for each in self.cases if any(_are_neighbours(mutant, kernel) for kernel in each.kernels)):
            for device in devices:
                kernels, stopped_by = self._launched_on(checker, each, device)
                if holding := self.holding(mutant, kernels, device.architecture):
                    return Elsewhere(holding[0], device.architecture)
                if stopped_by:
                    doubt = f"what {device.architecture} compiles is not known here: {stopped_by}"
        return Elsewhere(doubt=doubt)

    def _launched_on(self, checker: Checker, each: Surveyed, device: Device) -> tuple[list[Kernel], str | None]:
        if (each, device) not in self._launches:
            checker.change = None
            try:
                worker = checker.without_gpu(checker.usual_override)
                kernels, stopped_by = worker.call(probes.kernels_on, checker.target, each.source, device)
            except CheckError as error:
                kernels, stopped_by = [], str(error).partition("\n")[0]
            for kernel in kernels:
                self._find_regions(checker, kernel, device.architecture)
            self._launches[each, device] = kernels, stopped_by
        return self._launches[each, device]

    def _find_regions(self, checker: Checker, kernel: Kernel, architecture: str) -> None:
        if (kernel, architecture) not in self._regions:
            checker.change = None
            log = checker.call(probes.preprocessor_log, kernel, architecture, self._marked)
            paths = list(self._sources)
            regions = {(paths[label], index) for label, index in marked_regions(log)}
            if kernel.source.resolve() in self._sources and not regions:
                raise FatalError(f"the compiler does not say which parts of {kernel.source} it keeps: {log:.200}")
            self._regions[kernel, architecture] = regions

    def _region_of(self, mutant: Mutant) -> Region:
        return mutant.file.path, self._sources[mutant.file.path].region_at(mutant.edit.start)

    def _is_in_other_kernel(self, mutant: Mutant, kernel: Kernel) -> bool:
        """Return whether the mutant is in another `__global__` function. A name that a macro makes is never known."""
        source = self._sources[mutant.file.path]
        function = source.function_at(mutant.edit.start)
        return bool(function and function.is_kernel and function.name != kernel.name and kernel.name in source.kernels)


def _most_novel_first(cases: list[Surveyed]) -> list[Surveyed]:
    """Order the cases so that each brings as many new macro values and axis values as it can. Kills then come early."""
    unseen = {}
    for each in cases:
        macros = {repr((kernel.name, define)) for kernel in each.kernels for define in kernel.defines}
        unseen[each] = macros | {repr((each.op, axis)) for axis in each.case.subject.axes.items()}
    ordered = []
    while unseen:
        best = max(unseen, key=lambda each: len(unseen[each]))
        ordered.append(best)
        seen = unseen.pop(best)
        for features in unseen.values():
            features -= seen
    return ordered


def _are_neighbours(mutant: Mutant, kernel: Kernel) -> bool:
    """Return whether the kernel is in the mutant's plugin folder."""
    return bool(mutant.file.folder and kernel.source.resolve().is_relative_to(mutant.file.folder))
