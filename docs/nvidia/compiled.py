"""Mappings to plugins of NVIDIA's that come with full TensorRT. Pass their library with --plugin-library."""

import math
from typing import Any

import numpy as np

from conformance.compiled import OwnOutputs, maps
from conformance.convert.ops.selection import true_positions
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


def _is_plain_nms(top: int, keep: int, normalized: bool, eta: float) -> bool:
    return top < 0 < keep and normalized and eta == 1


@maps("multiclass_nms3", "EfficientNMS_TRT", claims=_is_plain_nms)
def efficient_nms(graph: Any, node: Any) -> Any:
    """The plugin has no limit for each class. It starts from an image's best 5,000 scores, whatever `nms_top_k` is."""
    boxes, scores = node.inputs[:2]
    keep, images = node["keep_top_k"], boxes.shape[0]
    if scores.rank != 3 or boxes.shape[2] != 4 or not _is_plain_nms(-1, keep, node["normalized"], node["nms_eta"]):
        raise Unsupported("EfficientNMS takes shared and normalized boxes, a fixed threshold and a limit on the rows")
    # It counts a score or an overlap that equals its threshold, and Paddle does not.
    least = np.dtype(graph.precision.storage).type(node["score_threshold"])
    least = least if float(least) > np.float32(node["score_threshold"]) else np.nextafter(least, least + 1)
    fields = {"score_threshold": least, "iou_threshold": np.nextafter(np.float32(node["nms_threshold"]), np.float32(2))}
    fields |= {"max_output_boxes": keep, "background_class": node["background_label"]}
    fields |= {"score_activation": 0, "box_coding": 0}

    def to_results(counts: Any, kept_boxes: Any, kept_scores: Any, classes: Any) -> Any:
        """It lists each image's rows by score, and does not say which boxes they are. Paddle lists them by class."""
        ranks, labels = graph.range(keep).to("int32"), classes.then("Unsqueeze", [2])
        of_class = graph.wide(scores).then("GatherND", labels.to("int64"), batch_dims=1)
        kept_scores, kept_boxes = kept_scores.to("float32").then("Unsqueeze", [2]), kept_boxes.to("float32")
        apart = (graph.wide(boxes).then("Unsqueeze", [1]) - kept_boxes.then("Unsqueeze", [2])).then("Abs")
        found = (apart.then("ReduceMax", [3], keepdims=0) + (of_class - kept_scores).then("Abs")).then("ArgMin", axis=2)
        found += graph.range(graph.extent(boxes, 0)).reshape(-1, 1, 1) * graph.extent(boxes, 1)
        keys = (classes * keep + ranks).to("float32").where(ranks < counts, 2.0**30)
        order = graph.multi("TopK", 2, -keys, [keep], axis=1)[1]
        real, count = true_positions((ranks < counts).reshape(-1))
        graph.counts.update(dict.fromkeys(node.outputs[:2], count))
        places = (order + graph.range(graph.extent(boxes, 0)).reshape(-1, 1) * keep).reshape(-1).then("Gather", real)
        rows = graph.op("Concat", labels.to("float32"), kept_scores, kept_boxes, axis=2).reshape(-1, 6)
        return rows.then("Gather", places), found.to("int32").reshape(-1, 1).then("Gather", places), counts.reshape(-1)

    types = [("int32", (images, 1)), ("float32", (images, keep, 4))]
    types += [("float32", (images, keep)), ("int32", (images, keep))]
    return [boxes, graph.op("Transpose", scores, perm=[0, 2, 1])], fields, OwnOutputs(types, to_results)
