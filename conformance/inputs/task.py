"""Works out a model's task, from the file beside it or else from its outputs."""

from conformance.errors import BadInput
from conformance.inputs.deployment import Deployment
from conformance.oracle.tasks import KINDS, Task
from conformance.precision import is_float
from conformance.program.flow import Flow
from conformance.program.model import Value

_SCORES = ("softmax", "log_softmax")


def task_of(program: bytes, deployment: Deployment, asked: str | None) -> Task:
    flow = Flow(program)
    guesses = [_guess(flow, value) for value in flow.fetches]
    for name in filter(None, [asked, deployment.task, *guesses]):
        fitting = [at for at, value in enumerate(flow.fetches) if KINDS[name].fits(value.dtype, value.shape)]
        if fitting:
            output = next((at for at in fitting if guesses[at] == name), fitting[0])
            is_doubtful = name == "embedding" and name not in (asked, deployment.task)
            return Task(name, output, deployment.labels, deployment.threshold, is_doubtful)
        if name == asked:
            shapes = ", ".join(f"{value.dtype}{list(value.shape)}" for value in flow.fetches)
            raise BadInput(f"--task {name} does not fit any output of the model: {shapes}")
    return Task("none")


def _guess(flow: Flow, value: Value) -> str | None:
    last = flow.last_op(value)
    if not is_float(value.dtype):
        return (
            {1: "classification", 3: "segmentation", 4: "segmentation"}.get(value.rank)
            if last.kind == "argmax"
            else None
        )
    if value.rank == 4:
        is_mask = last.kind in _SCORES or (last.kind == "sigmoid" and value.shape[1] == 1)
        return "segmentation" if is_mask else None
    if value.rank == 3:
        return "text" if last.kind in _SCORES and any(each.rank == 4 for each in flow.feeds.values()) else None
    if value.rank != 2 or value.shape[1] == 1:
        return None
    if "nms" in last.kind or ("scale_factor" in flow.feeds and KINDS["detection"].fits(value.dtype, value.shape)):
        return "detection"
    if last.kind == "add":  # a bias
        last = flow.last_op(last.inputs[0])
    return "classification" if last.kind in (*_SCORES, "matmul") else "embedding"
