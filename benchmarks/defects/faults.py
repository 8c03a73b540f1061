"""Faults outside DCNv2: in the other converters, the NHWC pass, the generic plugin, the cache and the runtime."""

from benchmarks.defects.fault import lowering, shipped, subtle
from benchmarks.defects.in_dcnv2 import BUILD, DCNV2

LAYOUT = "conformance/convert/layout.py"
CACHE = "conformance/runtime/cache.py"
GENERIC = "conformance/plugin/generic.py"
RUNNER = "conformance/runtime/runner.py"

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
    shipped(
        "elementwise_add is not in the NHWC pass", "nhwc_pass", ("conformance/convert/kinds.py", '    "add",\n', "")
    ),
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
        (LAYOUT, "reshape(padded_shape).transpose(perm)", "reshape(shape)"),
    ),
    shipped(
        "batch_norm ignores its mean",
        "batch_norm",
        lowering("layers", " - mean.constant.astype(np.float64) * factor", " - 0 * factor"),
    ),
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
        lowering("convolution", "+ uncounted_pads)", "+ uncounted_pads, 1)"),
    ),
    shipped(
        "ceil_mode's padding is settled at build time",
        "pool2d",
        lowering(
            "convolution", 'if node["ceil_mode"]:', 'if node["ceil_mode"] and -1 not in node.inputs[0].shape[2:]:'
        ),
    ),
    shipped(
        "nearest with aligned corners rounds down",
        "nearest_interp",
        lowering("sampling", "elif nearest and align_corners:", "elif False:"),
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
            "copy = value.constant.swapaxes(-1, -2)",
            "copy = value.constant = value.constant.swapaxes(-1, -2)",
        ),
    ),
    shipped(
        "layer_norm is built from fp16 layers",
        "layer_norm",
        lowering(
            "layers",
            '_normalized(graph.wide(x), axes, node["epsilon"])',
            '_normalized(graph.term(x), axes, node["epsilon"]).to("float32")',
        ),
    ),
    subtle(
        "layer_norm ignores its epsilon",
        "layer_norm",
        lowering("layers", 'axes, node["epsilon"])', "axes, 1e-5)"),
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
        lowering("unary", "if is_exact else graph.wide(x)", 'if is_exact else graph.cast(x, "float32")'),
    ),
    subtle(
        "a remainder takes the dividend's sign",
        "remainder",
        lowering("binary", 'remainder * y.then("Sign") < 0', "(remainder < 0) & (y > 0)"),
    ),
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
            'reduce("Min", indices.where(term.equals(extreme), 2**31 - 1)',
            'reduce("Max", indices.where(term.equals(extreme), 0)',
        ),
    ),
    subtle("a negative index is taken as zero", "gather", lowering("indexing", "indices + extents", "0")),
    subtle(
        "pad3d's front and back swapped", "pad3d", lowering("movement", "(front, back), (top", "(back, front), (top")
    ),
    subtle(
        "unfold's paddings read in another order",
        "unfold",
        lowering("convolution", "top, left, bottom, right =", "top, bottom, left, right ="),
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
            "((bin_index + 1) * size + (count - 1)) // count",
            "((bin_index + 1) * size // count).at_least(bin_index * size // count + 1)",
        ),
    ),
    subtle(
        "a plugin runs in fp32 between casts",
        "pad3d and plugin",
        (
            "conformance/convert/graph.py",
            "operands = [self.term(operand) for operand in inputs]\n        # Without",
            'operands = [self.cast(operand, "float32") for operand in inputs]\n        # Without',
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
            RUNNER,
            "set_input_shape(name, shape)",
            'set_input_shape(name, vars(self).setdefault("first " + name, shape))',
        ),
    ),
    subtle(
        "loaded plans share their table of buffers",
        "engine_op",
        (RUNNER, "        self.buffers: dict[str, Buffer] = {}\n", ""),
        (RUNNER, "self.buffers = {**", "Runner.buffers = {**"),
    ),
    subtle(
        "an unloaded engine is never freed",
        "engine_op",
        (
            RUNNER,
            "        self.device_bytes: int =",
            "        host._KEPT.append(self)\n        self.device_bytes: int =",
        ),
    ),
    subtle(
        "a run's buffers are never freed",
        "engine_op",
        ("conformance/runtime/cuda.py", "driver.cuMemFree(self._base)", "pass"),
    ),
]

FAULTS = {fault.name: fault for fault in [*DCNV2, *OTHERS]}
