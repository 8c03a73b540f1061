"""The worker processes that checks run in, and the GPU and references that they use."""

import contextlib
import fcntl
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from conformance import __version__
from conformance.oracle import budget
from conformance.reference.store import Store
from conformance.runtime import edition, machine
from conformance.stages import provenance
from conformance.stages.plan_store import PlanStore
from conformance.system.workers import Worker
from conformance.targets.base import Target


class Workers:
    """Serves one case at a time. A parallel run has one instance for each pytest-xdist process or `-j` thread."""

    def __init__(
        self,
        store: Store,
        time_limit: float,
        slot: int = 0,
        plans: PlanStore | None = None,
        targets: Sequence[Target] = (),
        custom_ops: Sequence[Path] = (),
        usual_override: str | None = "0",
    ) -> None:
        """`slot` is this instance's number in a parallel run. It picks the GPU where there are several.

        `usual_override` is the `edition.tf32_override` of the first case, whose worker also serves general questions.
        """
        self.usual_override = usual_override
        self.store = store
        self.plans = plans or PlanStore()
        self._time_limit = time_limit
        self._slot = slot
        self._targets = targets
        self._custom_ops = custom_ops
        self._workers: dict[tuple[str, str | None], Worker] = {}
        self._pinned: dict[str, str] = {}
        self._has_used_gpu = self._is_cancelled = False

    @cached_property
    def machine(self) -> machine.Machine:
        found = machine.probe(self._worker("builder", self.usual_override))
        if len(found.devices) > 1:
            self.restart()
            self._pinned = {"CUDA_VISIBLE_DEVICES": found.device(self._slot)}
        return found

    @cached_property
    def environment(self) -> dict[str, str | None]:
        """Return the versions and the GPU, as a result file records them."""
        found = {name: getattr(self.machine, name) for name in ("edition", "tensorrt", "gpu", "driver")}
        ours = {"paddle": self.store.paddle, "commit": provenance.own_commit(), "suite": __version__}
        ours |= {"budget": str(budget.VERSION), "files": provenance.own_files()}
        for target in self._targets:
            if version := self.store.converters.get(target.name) or target.version():
                found[target.name] = version
            found |= provenance.of_plugins(target.folders, target.plugin_libraries)
        found |= provenance.of_libraries(self._custom_ops)
        return {**found, **ours, **provenance.of_packages()}

    def builder(self, override: str | None) -> Worker:
        """Return the worker that converts, builds and runs. TF32 is set per process, so each setting has its own."""
        self.machine  # noqa: B018  (pins the GPU before any worker starts)
        return self._worker("builder", override)

    def loader(self, override: str | None) -> Worker:
        """Return a worker that never builds, so that nothing left in memory by a build can help a plan to load."""
        return self._worker("loader", override)

    def without_gpu(self, override: str | None) -> Worker:
        """Return a worker that cannot see a GPU, for calls that are made with pointers to nothing."""
        return self._worker("without GPU", None) if self.machine.gpu else self.builder(override)

    @contextlib.contextmanager
    def gpu(self, alone: bool = False) -> Iterator[None]:
        """Lock the GPU against all runs of the suite on this machine. The lock is shared unless `alone` is set."""
        name = self.machine.device(self._slot) if self.machine.devices else "none"
        with contextlib.ExitStack() as held:
            # Writer-preferring lock: exclusive requests go before new shared ones.
            with _locked(f"{name}.queue", fcntl.LOCK_SH if alone else fcntl.LOCK_EX):
                held.enter_context(_locked(name, fcntl.LOCK_EX if alone else fcntl.LOCK_SH))
            self._has_used_gpu = True
            yield

    def restart(self) -> None:
        """End the worker processes. New ones start when they are next needed."""
        # Ending a process frees its GPU memory and context, which must not overlap with another session's timing.
        with self.gpu() if self._has_used_gpu else contextlib.nullcontext():
            while self._workers:
                self._workers.popitem()[1].close()

    def cancel(self) -> None:
        """Make the present call and all later ones fail. This is safe from another thread."""
        self._is_cancelled = True
        self.store.cancel()
        for worker in list(self._workers.values()):
            worker.cancel()

    def close(self) -> None:
        self.restart()
        self.store.close()

    def _worker(self, role: str, override: str | None) -> Worker:
        if (role, override) not in self._workers:
            variables = {"CUDA_VISIBLE_DEVICES": ""} if role == "without GPU" else self._pinned
            self._workers[role, override] = new_worker(self._time_limit, override, variables)
            if self._is_cancelled:
                self._workers[role, override].cancel()
        return self._workers[role, override]


def new_worker(time_limit: float, override: str | None = None, variables: Mapping[str, str] | None = None) -> Worker:
    """Return a worker for converters, ONNX Runtime and TensorRT."""
    # NumPy's threads would compete with the other workers for cores.
    environment = {"OPENBLAS_NUM_THREADS": "1", **edition.worker_environment(override), **(variables or {})}
    return Worker(time_limit, environment, ["conformance.targets.onnx_cpu"])


@contextlib.contextmanager
def _locked(name: str, mode: int) -> Iterator[None]:
    path = Path(tempfile.gettempdir(), f"paddle-trt-conformance-{name}.lock")
    with contextlib.suppress(FileExistsError):  # it may be another user's, which can be opened only to read
        path.touch(exist_ok=False)
    with path.open("rb") as file:
        fcntl.flock(file, mode)
        yield
