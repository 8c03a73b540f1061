from typing import Any

from conformance.compiled import maps

PLUGIN_LIBRARIES = ["build/libgate_plugin.so"]
CUSTOM_OPS = ["build/libgate_op.so"]


@maps("gate", "Gate", dtypes=["fp32", "fp16"])
def gate(graph: Any, node: Any) -> tuple[list[Any], dict[str, Any]]:
    return node.inputs, {"slope": node["slope"]}
