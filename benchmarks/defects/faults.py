"""Faults to inject, each as edits to the text of a copy of the project."""

from dataclasses import dataclass
from pathlib import Path

Edit = tuple[str, str, str]
"""A file, text that it holds, and what replaces that."""


@dataclass(frozen=True)
class Fault:
    name: str
    selection: str
    """Markers of the ops that the edited code serves. Only their part of the `pr` tier is run."""
    edits: tuple[Edit, ...]
    shipped: bool = False
    """Whether a converter or plugin in this field has really shipped a fault of this kind."""

    def inject(self, root: Path) -> None:
        for file, old, new in self.edits:
            text = (root / file).read_text(encoding="utf-8")
            if old not in text:
                raise ValueError(f"{file} no longer holds {old!r}")
            (root / file).write_text(text.replace(old, new), encoding="utf-8")


def shipped(name: str, selection: str, *edits: Edit) -> Fault:
    return Fault(name, selection, edits, shipped=True)


def subtle(name: str, selection: str, *edits: Edit) -> Fault:
    return Fault(name, selection, edits)


def lowering(family: str, old: str, new: str) -> Edit:
    return f"conformance/convert/ops/{family}.py", old, new


BASE, LAYOUT, CACHE = "conformance/plugin/base.py", "conformance/convert/layout.py", "conformance/runtime/cache.py"
BUILD, GENERIC = "conformance/runtime/build.py", "conformance/plugin/generic.py"
LOWERED, PLUGIN = "dcnv2 and lowered", "dcnv2 and plugin"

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
        ("plugins/dcnv2/general.cu", "channel = group * inputs + ", "channel = "),
    ),
    shipped(
        "the lowering steps by the input's extent",
        LOWERED,
        lowering("dcn", "real(step))", 'op("Div", *(graph.cast(e[axis], "float32") for e in (size, out))))'),
    ),
    shipped(
        "the kernel uses the input's extent for the output's",
        PLUGIN,
        (
            "plugins/dcnv2/fused.cu",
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
        ("plugins/dcnv2/common.cuh", "p.offset + at(p, place.image,", "p.offset + at(p, 0,"),
    ),
    shipped("offsets of the wrong extent are not refused", PLUGIN, lowering("dcn", "_require(fits,", "_require(True,")),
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
        ("conformance/convert/registry.py", "Graph(precision)", 'Graph(Precision("fp32", "float32", 24))'),
    ),
    subtle(
        "positions in half precision",
        LOWERED,
        lowering(
            "dcn", 'op("Mul", position, unit)', 'op("Mul", position.to(graph.precision.storage).to("float32"), unit)'
        ),
    ),
    subtle("the offsets' y and x swapped", LOWERED, lowering("dcn", "moves, axis, axis=2", "moves, 1 - axis, axis=2")),
    subtle(
        "H and W swapped",
        LOWERED,
        lowering("dcn", 'graph.cast(size[axis], "float32")', 'graph.cast(size[1 - axis], "float32")'),
    ),
    subtle(
        "the two dilations swapped",
        LOWERED,
        lowering("dcn", "within[axis] * geometry.dilations[axis]", "within[axis] * geometry.dilations[1 - axis]"),
    ),
    subtle(
        "the border repeats its last pixel", LOWERED, lowering("dcn", 'padding_mode="zeros"', 'padding_mode="border"')
    ),
    subtle(
        "negative offsets are taken as zero",
        LOWERED,
        lowering("dcn", 'graph.cast(offset, "float32"), images', 'graph.cast(offset, "float32").at_least(0), images'),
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
        ("conformance/runtime/edition.py", '"1" if tf32 else "0"', '"1"'),
        (BUILD, "config.set_flag if tf32 else config.clear_flag", "config.set_flag"),
    ),
]

OTHERS = [
    shipped(
        "one output's dtype is left unconstrained",
        "yolo_box and plugin",
        (
            GENERIC,
            '        if wanted == "float":',
            '        if pos > num_inputs:\n            return True\n        if wanted == "float":',
        ),
    ),
    shipped(
        "the generic plugin offers only fp32",
        "generic_plugin",
        (GENERIC, "    Settings = Description", '    Settings = Description\n    dtypes = ("float32",)'),
    ),
    shipped(
        "a plugin keeps the shapes of its first run",
        "generic_plugin and dynamic",
        (
            GENERIC,
            "        self._function.compute(inputs,",
            '        first = vars(self).setdefault("first", inputs)\n'
            "        inputs = [DeviceTensor(a.pointer, b.shape, a.dtype) for a, b in zip(inputs, first)]\n"
            "        self._function.compute(inputs,",
        ),
    ),
    shipped(
        "look-alike subgraphs share one engine",
        "engine_op",
        (
            BUILD,
            "    outputs = [output.name for output in model.graph.output]\n",
            "    steps[-1] = EngineStep(steps[2].engine, steps[-1].outputs) if steps[4:] else steps[-1]\n"
            "    outputs = [output.name for output in model.graph.output]\n",
        ),
    ),
    shipped("the cache's key leaves out the shapes", "engine_op", (BUILD, "Key(graph, shapes,", "Key(graph, {},")),
    shipped("the cache's key leaves out the settings", "engine_op", (BUILD, '{"tf32": tf32}', "{}")),
    shipped(
        "the cache never hits after a restart",
        "engine_op",
        (CACHE, "rest.encode()", 'rest.encode() + b"%d" % __import__("os").getpid()'),
    ),
    subtle(
        "the cache's key leaves out the weights",
        "engine_op",
        (CACHE, "hashlib.sha256(self.graph)", "hashlib.sha256(self.graph[:200] + self.graph[-100:])"),
    ),
    shipped("elementwise_add is not in the NHWC pass", "nhwc_pass", (LAYOUT, '    "add",\n', "")),
    shipped(
        "a computed filter is treated as an activation",
        "nhwc_pass",
        (
            LAYOUT,
            'self._switch(node, [0], {"data',
            'self._switch(node, [0, 1] if node.kind == "conv2d" and node.inputs[1].constant is None else [0], {"data',
        ),
    ),
    subtle(
        "a constant is reshaped, not transposed, into a region",
        "nhwc_pass",
        (LAYOUT, "reshape(padded).transpose(_first(rank))", "reshape(shape)"),
    ),
    shipped("batch_norm ignores its mean", "batch_norm", lowering("layers", " - m * factor", " - 0 * factor")),
    shipped(
        "SAME keeps the dilation",
        "conv2d",
        lowering(
            "convolution",
            'if node["padding_algorithm"] == "SAME" else node["dilations"]',
            'if False else node["dilations"]',
        ),
    ),
    shipped(
        "VALID keeps the paddings",
        "conv2d",
        lowering("convolution", '    if node["padding_algorithm"] == "VALID":', "    if False:"),
    ),
    shipped(
        "ceil_mode's padding counts toward the divisor",
        "pool2d",
        lowering("convolution", "in zip(more, margins, strict=True)])", "in zip(more, margins, strict=True)], 1)"),
    ),
    shipped(
        "ceil_mode's padding is settled at build time",
        "pool2d",
        lowering(
            "convolution", '(s - 1) * node["ceil_mode"]', '(s - 1) * (node["ceil_mode"] and -1 not in x.shape[2:])'
        ),
    ),
    shipped(
        "nearest with aligned corners rounds down",
        "nearest_interp",
        lowering("sampling", "unit if nearest and corners else 0", "0"),
    ),
    shipped(
        "bilinear sampling becomes nearest",
        "grid_sample",
        lowering("sampling", 'if node["mode"] == "nearest" else None', ""),
    ),
    shipped(
        "negative slice bounds are not wrapped",
        "slice",
        lowering("movement", "np.clip(numbers, -END, END)", "np.clip(numbers, 0, END)"),
    ),
    shipped(
        "a shared weight is transposed in place",
        "fc",
        lowering(
            "layers",
            "            return graph.constant(value.constant.swapaxes(-1, -2),",
            "            value.constant = value.constant.swapaxes(-1, -2)\n"
            "            return graph.constant(value.constant,",
        ),
    ),
    shipped(
        "layer_norm is built from fp16 layers",
        "layer_norm",
        lowering(
            "layers",
            '_normalized(graph.wide(x), list(range(first, x.rank)), node["epsilon"])',
            '_normalized(graph.term(x), list(range(first, x.rank)), node["epsilon"]).to("float32")',
        ),
    ),
    subtle(
        "layer_norm ignores its epsilon",
        "layer_norm",
        lowering("layers", 'x.rank)), node["epsilon"])', "x.rank)), 1e-5)"),
    ),
    subtle("gelu is always the exact one", "gelu", lowering("unary", 'if node["approximate"]:', "if False:")),
    subtle(
        "softplus overflows",
        "logsigmoid",
        lowering("unary", 'x.then("Relu") + (-x.then("Abs")).then("Softplus")', '(x.then("Exp") + 1).then("Log")'),
    ),
    subtle("halves are rounded up", "round", lowering("unary", 'x.then("Round")', '(x + 0.5).then("Floor")')),
    subtle(
        "integers pass through fp32",
        "scale",
        lowering("unary", "if one_step else graph.wide(x)", 'if one_step else graph.cast(x, "float32")'),
    ),
    subtle("a remainder takes the dividend's sign", "remainder", lowering("binary", " | ((rest > 0) & (y < 0))", "")),
    subtle(
        "not_equal finds NaN equal to all",
        "not_equal",
        lowering("binary", "return ~result if", 'return (~result if x.dtype == "bool" else (x < y) | (x > y)) if'),
    ),
    subtle(
        "a mean is summed in fp16",
        "mean",
        lowering(
            "reduction",
            "    return reduce(node.kind.capitalize(), term,",
            '    if node.kind == "mean":\n'
            "        half = graph.term(x)\n"
            '        return reduce("Sum", half, axes, node["keepdim"]) / reduce("Sum", '
            'half.equals(half).to(half.dtype), axes, node["keepdim"])\n'
            "    return reduce(node.kind.capitalize(), term,",
        ),
    ),
    subtle(
        "argmax picks the last of equals",
        "argmax",
        lowering(
            "reduction",
            'reduce("Min", places.where(term.equals(best), 2**31 - 1)',
            'reduce("Max", places.where(term.equals(best), 0)',
        ),
    ),
    subtle("a negative index is taken as zero", "gather", lowering("indexing", "given + extents", "0")),
    subtle(
        "pad3d's front and back swapped", "pad3d", lowering("movement", "(front, back), (top", "(back, front), (top")
    ),
    subtle(
        "unfold's paddings read in another order",
        "unfold",
        lowering("convolution", "(top, left, bottom, right)", "(top, bottom, left, right)"),
    ),
    subtle(
        "boxes are clipped one pixel too far out",
        "yolo_box",
        lowering("sampling", "at_most(pixels - 1)", "at_most(pixels)"),
    ),
    subtle(
        "an adaptive bin ends one pixel early",
        "pool2d",
        lowering(
            "convolution",
            "((which + 1) * size + (count - 1)) // count",
            "((which + 1) * size // count).at_least(which * size // count + 1)",
        ),
    ),
    subtle(
        "a plugin runs in fp32 between casts",
        "pad3d and plugin",
        (
            "conformance/convert/graph.py",
            "operands = [self.term(each) for each in inputs]\n        # Without",
            'operands = [self.cast(each, "float32") for each in inputs]\n        # Without',
        ),
    ),
    subtle(
        "a reflection is off by one in a kernel",
        "pad3d and plugin",
        ("plugins/generic/kernels.cu", "2 * (size - 1) - at", "2 * size - 1 - at"),
    ),
    subtle(
        "the runtime keeps the first input shape",
        "relu and dynamic",
        (
            "conformance/runtime/runner.py",
            "set_input_shape(name, given.shape)",
            'set_input_shape(name, vars(self).setdefault("first " + name, given.shape))',
        ),
    ),
]

FAULTS = {fault.name: fault for fault in [*DCNV2, *OTHERS]}
