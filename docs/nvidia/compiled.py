"""Mappings to plugins of NVIDIA's that come with full TensorRT. Pass their library with --plugin-library."""

import math
from typing import Any

import numpy as np

from conformance.compiled import maps
from conformance.errors import Unsupported


@maps("dcnv2", "ModulatedDeformConv2d", version="2", claims=lambda mask: mask)
def deformable_convolution(graph: Any, node: Any) -> Any:
    x, offset, weight, mask = node.inputs
    if mask is None:
        raise Unsupported("ModulatedDeformConv2d needs a mask")
    fields = {"stride": node["strides"][::-1], "padding": node["paddings"][::-1], "dilation": node["dilations"][::-1]}
    fields |= {"group": node["groups"], "deformable_group": node["deformable_groups"]}
    return [x, offset, mask, weight], fields


@maps("ms_deform_attn", "MultiscaleDeformableAttnPlugin_TRT", version="2")
def deformable_attention(graph: Any, node: Any) -> Any:
    values, locations, weights = node.inputs
    sizes = np.array([part.inputs[0].shape[2:] for part in node.parts if part.kind == "grid_sample"], "int32")
    if sizes.min() < 0:
        raise Unsupported("the height and width of each level must be static")
    starts = np.cumsum([0, *map(math.prod, sizes[:-1])], dtype="int32")
    [result] = node.outputs
    return [values, sizes, starts, locations, weights], {}, {result: (*result.shape[:2], *values.shape[2:])}


@maps("skip_layer_norm", "CustomSkipLayerNormPluginDynamic", version="5", claims=lambda epsilon: epsilon < 1e-7)
def skip_layer_norm(graph: Any, node: Any) -> Any:
    x, skip, scale, bias = node.inputs
    if node["epsilon"] > 1e-7:
        raise Unsupported("CustomSkipLayerNormPluginDynamic takes no epsilon")
    fields = {"type_id": int(graph.precision.name == "fp16"), "ld": x.shape[2]}
    fields |= {"gamma": scale.constant.astype("float32"), "beta": bias.constant.astype("float32")}
    return [x, skip], fields, {value: (*value.shape, 1, 1) for value in (x, skip, *node.outputs)}


@maps("roi_align", "ROIAlign_TRT", version="2")
def roi_align(graph: Any, node: Any) -> Any:
    x, boxes, boxes_in_image = node.inputs
    numbers = graph.range(graph.extent(boxes, 0)).to("int32")
    if boxes_in_image:  # a box's image is the number of images that end at or before it
        is_past = numbers.reshape(-1, 1) >= graph.cast(boxes_in_image, "int32").then("CumSum", 0)
        images = is_past.to("int32").then("ReduceSum", [1], keepdims=0)
    else:
        images = numbers * 0
    fields = {"output_height": node["pooled_height"], "output_width": node["pooled_width"], "mode": 1}
    fields |= {"sampling_ratio": max(node["sampling_ratio"], 0), "spatial_scale": node["spatial_scale"]}
    return [x, boxes, images], fields | {"coordinate_transformation_mode": node["aligned"]}


_REDUCTIONS = {"add": "add", "mul": "mul", "amax": "max", "amin": "min"}


@maps("put_along_axis", "ScatterElements", version="2", claims=lambda reduce, own: own and reduce in _REDUCTIONS)
def scatter_elements(graph: Any, node: Any) -> Any:
    x, index, updates = node.inputs
    if node["reduce"] not in _REDUCTIONS or not node["include_self"]:
        raise Unsupported("ScatterElements adds, multiplies or compares, and always includes the tensor's own elements")
    # The parser counts a string's closing zero, and the plugin then does not know the name. So it goes as bytes.
    fields = {"axis": node["axis"] % x.rank, "reduction": np.frombuffer(_REDUCTIONS[node["reduce"]].encode(), "int8")}
    return [x, graph.cast(index, "int64"), updates], fields
