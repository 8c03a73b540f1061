"""Each rule of the contract kit, broken in a copy of the documented example."""

import shutil

import pytest

from conformance.plugin.contract import RULES
from conformance.runtime.bindings import EDITION

EXAMPLE = "docs/examples/lerp"
DYNAMIC = "--case=lerp-fp16-dyn_n-*"
IMPORTS = """
import dataclasses
import numpy as np
from conformance.runtime import cuda
from conformance.runtime.bindings import trt
"""

# Each is the body of a subclass of the example's plugin.
ON_CPU = {
    "required-methods: no set_tactic": """
        set_tactic = trt.IPluginV3OneRuntime.set_tactic""",
    "required-methods: no get_output_shapes": """
        get_output_shapes = trt.IPluginV3OneBuild.get_output_shapes""",
    "return-types: a workspace size that is no integer": """
        def workspace_bytes(self, smallest, largest, dtype):
            return math.prod(largest[0]) / 2""",
    "return-types: a tactic of zero": """
        def get_valid_tactics(self):
            return [0, 1]""",
    "return-types: a clone that is not returned": """
        def attach_to_context(self, context):
            self.clone()""",
    "return-types: too many output dtypes": """
        def get_output_data_types(self, types):
            return types""",
    "offers-dtype: a look at a later tensor": """
        def supports_format_combination(self, pos, in_out, count):
            return super().supports_format_combination(pos, in_out, count) and in_out[-1].desc.type == trt.float16""",
    "round-trip: a later field overwrites an earlier one": """
        @classmethod
        def migrate(cls, version, settings):
            return {"share": float(version)}""",
    "round-trip: only the second load fails": """
        @classmethod
        def migrate(cls, version, settings):
            return {"share": np.float64(settings["share"])}
        def get_fields_to_serialize(self):
            was_loaded = isinstance(self.settings.share, np.float64)
            return trt.PluginFieldCollection([]) if was_loaded else super().get_fields_to_serialize()""",
    "output-dtype: a stored dtype": """
        def get_output_data_types(self, types):
            return [trt.float32]""",
    "refuses-shapes: no refusal": """
        def check_shapes(self, shapes):
            pass""",
    "clone: state missing from the clone": """
        def clone(self):
            return type(self)(Settings(0.0))""",
    "constrains-outputs: an output left free": """
        def supports_format_combination(self, pos, in_out, count):
            return pos >= count or super().supports_format_combination(pos, in_out, count)""",
    "offers-dtype: only fp32": """
        dtypes = ("float32",)""",
    "shape-functions: two answers": """
        def output_shapes(self, shapes):
            return [shapes[0] if isinstance(shapes[0][0], int) else [shapes[0][0] * 2, *shapes[0][1:]]]""",
}
ON_GPU = {
    "tactics: the second one does nothing": """
        def get_valid_tactics(self):
            return [1, 2]
        def launch(self, *arguments):
            if self.tactic != 2:
                super().launch(*arguments)""",
    "clone: state that only a first initialization makes": """
        def attach_to_context(self, context):
            attached = super().attach_to_context(context)
            attached.ready = not hasattr(self, "ready")
            return attached
        def clone(self):
            copy = super().clone()
            if hasattr(self, "ready"):
                copy.ready = False
            return copy
        def launch(self, *arguments):
            if self.ready:
                super().launch(*arguments)""",
    "stream: a copy on the default stream": """
        def workspace_bytes(self, smallest, largest, dtype):
            return 4 * math.prod(largest[0])
        def launch(self, inputs, outputs, workspace, stream):
            cuda.call("cuMemcpyDtoDAsync", workspace, inputs[0].pointer, 2 * math.prod(inputs[0].shape), 0)
            copy = dataclasses.replace(inputs[0], pointer=workspace)
            super().launch([copy, inputs[1]], outputs, workspace, stream)""",
    "capture: it waits for the stream": """
        def launch(self, inputs, outputs, workspace, stream):
            super().launch(inputs, outputs, workspace, stream)
            cuda.call("cuStreamSynchronize", stream)""",
    "shape-state: the first shape is kept": """
        def launch(self, inputs, outputs, workspace, stream):
            self.first = getattr(self, "first", inputs[0].shape)
            kept = dataclasses.replace(inputs[0], shape=min(self.first, inputs[0].shape))
            super().launch([kept, inputs[1]], outputs, workspace, stream)""",
    "memory: past the output": """
        def launch(self, inputs, outputs, workspace, stream):
            super().launch(inputs, outputs, workspace, stream)
            cuda.call("cuMemsetD8Async", outputs[0].pointer + 2 * math.prod(outputs[0].shape), 0, 2, stream)""",
    "memory: a workspace that it did not ask for": """
        def launch(self, inputs, outputs, workspace, stream):
            cuda.call("cuMemsetD8Async", workspace, 0, 16, stream)
            super().launch(inputs, outputs, workspace, stream)""",
    "formats: every format is offered": """
        def supports_format_combination(self, pos, in_out, count):
            return in_out[pos].desc.type == in_out[0].desc.type""",
    "round-trip: the same wrong fields each time": """
        def get_fields_to_serialize(self):
            self.stand_in = Lerp(Settings(0.5))
            return self.stand_in.get_fields_to_serialize()""",
}


def run_kit(project, check):
    outcome = project.pytest("--plugins", EXAMPLE, DYNAMIC, "--case=lerp-invalid-*", "-m", check, "--hosted")
    failed = [each for each in outcome.run.results.values() if each.outcome == "failed"]
    assert outcome.status == 1 and {each.symptom for each in failed} == {"contract"}
    return "\n".join(each.reason for each in failed)


@pytest.mark.parametrize(
    ("name", "check"),
    [(name, "contract and not contract_gpu") for name in ON_CPU]
    + [pytest.param(name, "contract_gpu", marks=pytest.mark.gpu) for name in ON_GPU],
)
def test_a_broken_rule_is_named(project, name, check):
    if name.startswith("shape-functions") and not EDITION.takes_plugins:
        pytest.skip("only a TensorRT that takes plugins can call get_output_shapes")
    faulty = f"{IMPORTS}\nclass Faulty(Lerp):{(ON_CPU | ON_GPU)[name]}\n\nCREATORS = [Creator(Faulty)]"
    project.edit(f"{EXAMPLE}/plugin.py", "CREATORS = [Creator(Lerp)]", faulty)
    assert f"broken rule {name.partition(':')[0]} " in run_kit(project, check)


def test_a_creator_that_only_the_converter_registers(project):
    project.edit(f"{EXAMPLE}/plugin.py", "CREATORS = [Creator(Lerp)]", "CREATOR = Creator(Lerp)")
    registering = "from conformance.runtime.bindings import trt\nfrom .plugin import CREATOR\n"
    registering += "trt.get_plugin_registry().register_creator(CREATOR, '')\n"
    project.edit(f"{EXAMPLE}/convert.py", "@converter(", registering + "@converter(")
    assert "broken rule new-process " in run_kit(project, "contract and not contract_gpu")


def test_a_payload_with_no_checksum(project):
    project.mutate(
        "conformance/plugin/payload.py", "if _CHECKSUM.unpack_from(data, end)[0] != zlib.crc32(data[:end])", "if False"
    )
    assert "broken rule damaged-payload " in run_kit(project, "contract and not contract_gpu")


def test_every_rule_has_a_fault_and_is_documented(project, pytestconfig):
    assert {name.partition(":")[0] for name in ON_CPU | ON_GPU} | {"new-process", "damaged-payload"} == set(RULES)
    page = (pytestconfig.rootpath / "docs/plugins.md").read_text()
    assert all(f"| `{rule}` |" in page for rule in RULES)


def test_the_example_passes_from_a_folder_of_the_users(project, tmp_path):
    folder = shutil.copytree(project.path / EXAMPLE, tmp_path / "my plugins" / "lerp")
    outcome = project.pytest(f"--plugins={folder.parent}", "-m", "lerp")
    passed = {each.check for each in outcome.run.results.values() if each.outcome == "passed"}
    assert outcome.status == 0 and passed >= {"convert", "build", "contract"}
    assert set(outcome.run.counts()) <= {"passed", "not-run"} and not outcome.run.notes


def test_a_folder_that_does_not_import_is_reported_with_the_line(project):
    project.edit(f"{EXAMPLE}/op.py", 'dtypes=["fp32", "fp16"]', 'dtypes=["fp8"]')
    outcome = project.conformance("list", "--plugins", EXAMPLE)
    assert outcome.status == 2 and "op.py:6: " in outcome.output and "unknown dtype 'fp8'" in outcome.output
