"""Runs a model once on each of many inputs, as quickly as Paddle can. The worker holds it between calls."""

import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from conformance.cases.lazy import paddle
from conformance.errors import Finding, gist_of
from conformance.oracle.digests import Digest, digest
from conformance.oracle.tasks import Task
from conformance.precision import Array, is_float
from conformance.program import parameters
from conformance.program.flow import Flow
from conformance.reference.in_paddle.interpreter import Interpreter
from conformance.reference.in_paddle.one_op import REFUSALS

Feeds = Mapping[str, Array]
WAYS = ("onednn", "predictor", "interpreter")
"""From the quickest on. The predictor refuses some models, and gets quantized ones wrong."""
_KEPT_SHAPES = 8

_held: list[Callable[[Feeds], list[Array]]] = []


def hold(program: bytes, weights: Mapping[str, Array], way: str) -> None:
    _held[:] = [Interpreter(Flow(program), weights).run if way == "interpreter" else predictor(program, weights, way)]


def digests(runs: Sequence[Feeds], task: Task) -> list[Digest | str]:
    """Return the digest of each run, or why Paddle refuses it."""
    if not _held:
        raise Finding("reference", "Paddle's process ended between two inputs")
    found: list[Digest | str] = []
    for feeds in runs:
        try:
            found.append(digest(_held[0](feeds), task))
        except REFUSALS as error:
            found.append(gist_of(str(error)))
    return found


def predictor(program: bytes, weights: Mapping[str, Array], way: str) -> Callable[[Feeds], list[Array]]:
    with tempfile.TemporaryDirectory() as folder:
        (graph := Path(folder, "model.json")).write_bytes(program)
        (packed := Path(folder, "model.pdiparams")).write_bytes(parameters.pack(weights))
        settings = paddle.inference.Config(str(graph), str(packed))
        settings.disable_glog_info()
        if way == "onednn":
            settings.set_onednn_cache_capacity(_KEPT_SHAPES)
        else:
            settings.disable_onednn()
        loaded = paddle.inference.create_predictor(settings)
    declared = {name: value.dtype for name, value in Flow(program).feeds.items()}

    def run(feeds: Feeds) -> list[Array]:
        for name in loaded.get_input_names():
            array = feeds[name].astype(declared[name]) if is_float(declared[name]) else feeds[name].copy()
            loaded.get_input_handle(name).copy_from_cpu(array)
        loaded.run()
        return [loaded.get_output_handle(name).copy_to_cpu() for name in loaded.get_output_names()]

    return run
