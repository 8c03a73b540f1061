"""Faults in DCNv2's lowering, kernels and plugin."""

from benchmarks.defects.fault import lowering, shipped, subtle

BASE = "conformance/plugin/base.py"
BUILD = "conformance/runtime/build.py"
LOWERED = "dcnv2 and lowered"
PLUGIN = "dcnv2 and plugin"

DCNV2 = [
    shipped(
        "a later field overwrites an earlier one",
        PLUGIN,
        (
            BASE,
            "        frozen = {",
            "        values.update(strides=values['dilations']) if _PAYLOAD in given else 0\n        frozen = {",
        ),
    ),
    shipped(
        "the output dtype does not follow the input",
        PLUGIN,
        (BASE, "[input_types[0]] * self.num_outputs", "[trt.float16] * self.num_outputs"),
    ),
    shipped("the kernel runs in a stored dtype", PLUGIN, ("plugins/dcnv2/plugin.py", "inputs[0].dtype", '"float16"')),
    shipped(
        "weights outside fp16's range pass in silence",
        "dcnv2",
        ("conformance/convert/graph.py", "if result is not array and", "if False and"),
    ),
    shipped(
        "groups ignored by the lowering",
        LOWERED,
        lowering(
            "dcn",
            '    return op("Conv", columns,',
            '    columns = op("Gather", columns, np.arange(channels * taps) % (filters[1] * taps), axis=1)\n'
            '    return op("Conv", columns,',
        ),
    ),
    shipped(
        "groups ignored by the kernel",
        PLUGIN,
        ("plugins/dcnv2/general.cu", "channel = group * group_inputs + ", "channel = "),
    ),
    shipped(
        "the lowering steps by the input's extent",
        LOWERED,
        lowering(
            "dcn",
            "floats(stride))",
            'op("Div", *(graph.cast(size[axis], "float32") for size in (input_size, output_size))))',
        ),
    ),
    shipped(
        "the kernel uses the input's extent for the output's",
        PLUGIN,
        (
            "plugins/dcnv2/sampling.cuh",
            "row * p.ow + column, row, column}",
            "row * p.ow + column, (row * p.ow + column) / p.w, column}",
        ),
    ),
    shipped(
        "the lowering gets only the first sample right",
        LOWERED,
        lowering(
            "dcn",
            'reshape(graph.cast(offset, "float32")',
            'reshape(graph.cast(op("Gather", offset, graph.range(batch.reshape()) * 0), "float32")',
        ),
    ),
    shipped(
        "the kernel gets only the first sample right",
        PLUGIN,
        ("plugins/dcnv2/common.cuh", "p.offset + element_index(p, place.image,", "p.offset + element_index(p, 0,"),
    ),
    shipped(
        "offsets of the wrong extent are not refused", PLUGIN, lowering("dcn", "_require(matches,", "_require(True,")
    ),
    shipped(
        "only the second load fails",
        PLUGIN,
        (
            BASE,
            "        return self._plugin(self._plugin.Settings(**frozen))",
            "        made = self._plugin(self._plugin.Settings(**frozen))\n"
            "        made.settings_version += _PAYLOAD in given\n"
            "        return made",
        ),
    ),
    shipped(
        "the creator is not registered in a new process",
        PLUGIN,
        ("conformance/targets/via_onnx.py", "        self._register()\n        for payload", "        for payload"),
        ("conformance/targets/via_onnx.py", "        self._register()\n        return Runner", "        return Runner"),
    ),
    shipped(
        "state is missing from an attached clone",
        PLUGIN,
        (
            BASE,
            "        return self.clone()",
            "        return type(self)(dataclasses.replace(self.settings, dilations=(1, 1)))",
        ),
    ),
    shipped(
        "work goes to the default stream",
        PLUGIN,
        (BASE, "outputs), workspace, stream)", "outputs), workspace, 0)"),
    ),
    shipped(
        "an fp16 case runs in fp32",
        LOWERED,
        ("conformance/convert/graph.py", "self.precision = precision\n", 'self.precision = PRECISIONS["fp32"]\n'),
    ),
    subtle(
        "positions in half precision",
        LOWERED,
        lowering(
            "dcn", 'op("Mul", position, scale)', 'op("Mul", position.to(graph.precision.storage).to("float32"), scale)'
        ),
    ),
    subtle(
        "the offsets' y and x swapped", LOWERED, lowering("dcn", "offsets, axis, axis=2", "offsets, 1 - axis, axis=2")
    ),
    subtle(
        "H and W swapped",
        LOWERED,
        lowering("dcn", 'graph.cast(input_size[axis], "float32")', 'graph.cast(input_size[1 - axis], "float32")'),
    ),
    subtle(
        "the two dilations swapped",
        LOWERED,
        lowering(
            "dcn", "tap_indices[axis] * geometry.dilations[axis]", "tap_indices[axis] * geometry.dilations[1 - axis]"
        ),
    ),
    subtle(
        "the border repeats its last pixel", LOWERED, lowering("dcn", 'padding_mode="zeros"', 'padding_mode="border"')
    ),
    subtle(
        "negative offsets are taken as zero",
        LOWERED,
        lowering(
            "dcn",
            'graph.cast(offset, "float32"), image_count',
            'graph.cast(offset, "float32").at_least(0), image_count',
        ),
    ),
    subtle(
        "the mask is clamped to 0..1",
        LOWERED,
        lowering("dcn", 'graph.cast(mask, "float32")', 'graph.cast(mask, "float32").at_least(0).at_most(1)'),
    ),
    subtle(
        "a half-precision output is 1% too large",
        LOWERED,
        lowering(
            "dcn",
            "graph.cast(samples, graph.precision.storage)",
            'graph.cast(samples * (1.01 if graph.precision.name == "fp16" else 1), graph.precision.storage)',
        ),
    ),
    subtle(
        "the plugin's bias is dropped",
        PLUGIN,
        ("plugins/dcnv2/convert.py", "bias.constant.reshape(channels)", "bias.constant.reshape(channels) * 0"),
    ),
    subtle(
        "the last channel of a tile is dropped in packing",
        PLUGIN,
        (
            "plugins/dcnv2/convert.py",
            "packed = weight.transpose(TO_NHWC)",
            "packed = weight.transpose(TO_NHWC).copy()\n    packed[..., 63::64] = 0",
        ),
    ),
    subtle(
        "TF32 is offered as fp32",
        LOWERED,
        ("conformance/runtime/edition.py", '    return "0"\n', '    return "1"\n'),
        (BUILD, "config.clear_flag", "config.set_flag"),
    ),
]
