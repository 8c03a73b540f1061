"""The plugin host beside the real TensorRT, which builds plugins into engines on a CPU from RTX 1.7 on."""

import dataclasses
import itertools

import numpy as np
import pytest
from onnx import TensorProto, helper

from conformance.errors import Finding

TRACED = [
    *("clone", "destroy", "get_output_data_types", "supports_format_combination", "configure_plugin"),
    *("get_workspace_size", "get_valid_tactics", "get_fields_to_serialize"),
]
NAMES = itertools.count()


def build(hosted, failing=None, error=None):
    """In a worker, build one plugin node. Return the calls that it got, and the fields that its creator got."""
    from conformance.plugin.base import Creator, Plugin
    from conformance.runtime import build, host
    from conformance.runtime.bindings import trt

    calls, fields = [], []

    @dataclasses.dataclass(frozen=True)
    class Settings:
        count: int
        share: float
        pads: tuple[int, ...]
        mode: str

    class Plain(Plugin):
        def output_shapes(self, shapes):
            return [shapes[0]]

        def get_valid_tactics(self):
            return [3, 5]

        def destroy(self):
            pass

    def traced(method):
        def call(self, *arguments):
            later = None
            if method == "supports_format_combination":
                later = [each.desc.type.name for each in arguments[1][arguments[0] + 1 :]]
            calls.append((method, later))
            if method == failing:
                raise error
            return getattr(Plain, method)(self, *arguments)

        return call

    class Recording(Creator):
        def create_plugin(self, name, given, phase):
            fields.append((name, [(each.name, each.type.name, np.asarray(each.data).tolist()) for each in given]))
            return super().create_plugin(name, given, phase)

    members = {method: traced(method) for method in TRACED} | {"name": f"Traced{next(NAMES)}", "Settings": Settings}
    creator = host.CREATORS[members["name"], "1", ""] = Recording(type("Traced", (Plain,), members))
    trt.get_plugin_registry().register_creator(creator, "")
    attributes = {"plugin_version": "1", "plugin_namespace": "", "count": 2, "share": 1, "pads": [1, -2], "mode": "hi"}
    node = helper.make_node(members["name"], ["x", "y"], ["z"], "the node", domain="trt.plugins", **attributes)
    x, y, z = (helper.make_tensor_value_info(name, TensorProto.FLOAT16, [None, 3]) for name in "xyz")
    opsets = [helper.make_opsetid("", 22), helper.make_opsetid("trt.plugins", 1)]
    model = helper.make_model(helper.make_graph([node], "g", [x, y], [z]), opset_imports=opsets, ir_version=10)
    spans = dict.fromkeys("xy", host.Span("float16", ((1, 3), (2, 3), (3, 3))))
    if hosted:
        host.configure(node, spans)
    else:
        build.build_engine(build.Piece(model, [node], {"z": "float16"}), spans, False)
    return calls, fields[0]


@pytest.fixture
def worker(workers):
    if not workers.machine.takes_plugins or workers.machine.no_build:
        pytest.skip("not-run: this TensorRT builds no plugin into an engine here")
    return workers.builder("0")


def test_the_host_makes_tensorrts_calls_in_tensorrts_order(worker):
    (theirs, their_fields), (ours, our_fields) = (worker.call(build, hosted) for hosted in (False, True))
    assert our_fields == their_fields
    assert {method for method, _ in ours} == {method for method, _ in theirs} == set(TRACED)
    remaining = iter(theirs)  # TensorRT repeats some calls, so ours need only be a subsequence
    assert all(call in remaining for call in ours)


@pytest.mark.parametrize("method", ["clone", "get_output_data_types", "configure_plugin", "get_workspace_size"])
def test_an_exception_inside_an_engine_build_keeps_its_text_and_line(worker, method):
    with pytest.raises(Finding) as caught:
        worker.call(build, False, method, KeyError("the plugin's own words"))
    assert "KeyError" in str(caught.value) and "the plugin's own words" in str(caught.value)
    assert "test_host.py" in str(caught.value)


def test_a_cuda_error_inside_an_engine_replaces_the_worker(worker):
    with pytest.raises(Finding) as caught:
        worker.call(build, False, "configure_plugin", RuntimeError("cuLaunchKernel: CUDA_ERROR_ILLEGAL_ADDRESS"))
    assert caught.value.symptom == "cuda-error" and worker.pid is None


def test_a_field_that_the_parser_would_cut_to_32_bits_is_refused():
    from conformance.runtime import host

    with pytest.raises(Finding, match="32 bits"):
        host._field(helper.make_attribute("count", 2**33))
