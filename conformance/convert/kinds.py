"""The kinds of op that the passes over a program tell apart."""

SWITCHED = {
    *("conv2d", "conv2d_transpose", "conv3d", "conv3d_transpose", "depthwise_conv2d", "depthwise_conv2d_transpose"),
    *("batch_norm", "bilinear_interp", "group_norm", "nearest_interp", "pool2d", "pool3d", "prelu", "temporal_shift"),
    *("bicubic_interp", "channel_shuffle", "linear_interp", "pixel_shuffle", "pixel_unshuffle", "trilinear_interp"),
}
"""Ops with a `data_format`. It applies only to their first input, never to a filter, even a computed one."""

POINTWISE = {
    *("abs", "acosh", "asinh", "assign", "atanh", "bitwise_not", "cast", "ceil", "celu", "clip", "cos", "cosh"),
    *("dropout", "elu", "erf", "exp", "floor", "full_like", "gelu", "hardsigmoid", "hardswish", "isnan"),
    *("leaky_relu", "log", "logical_not", "logsigmoid", "mish", "pow", "reciprocal", "relu", "relu6", "round"),
    *("rsqrt", "scale", "selu", "sigmoid", "sign", "silu", "sin", "sinh", "softplus", "sqrt", "square", "stanh"),
    *("share_data", "swish", "tanh", "tanh_shrink", "thresholded_relu"),
    *("acos", "asin", "atan", "expm1", "hardshrink", "hardtanh", "isfinite", "isinf", "log10", "log1p", "log2"),
    *("softshrink", "softsign", "tan", "trunc"),
}
"""Elementwise ops on their first input. Any other inputs are scalars."""

BROADCASTING = {
    "add",
    *("atan2", "bitwise_left_shift", "bitwise_right_shift", "fmax", "fmin", "masked_fill"),
    *("divide", "elementwise_pow", "floor_divide", "maximum", "minimum", "multiply", "remainder", "subtract", "where"),
    *("equal", "greater_equal", "greater_than", "less_equal", "less_than", "not_equal"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "logical_and", "logical_or", "logical_xor"),
}
"""Elementwise ops whose inputs are broadcast against each other, so all of them must be switched."""

COMMUTATIVE = {
    *("add", "equal", "fmax", "fmin", "maximum", "minimum", "multiply", "not_equal"),
    *("bitwise_and", "bitwise_or", "bitwise_xor", "logical_and", "logical_or", "logical_xor"),
}

AXES_AT: dict[str, int | str] = {
    **{"concat": 1, "split": 2, "split_with_num": 1, "max": 1, "mean": 1, "min": 1, "sum": 1},
    **{"log_softmax": "axis", "softmax": "axis", "slice": "axes"},
}
"""Ops that may stay in a region, each with the position of the input or the name of the attribute with its axes."""

ALONG_AXES = {
    *AXES_AT,
    *("all", "any", "argmax", "argmin", "argsort", "cumsum", "flip", "gather", "index_select", "logsumexp", "p_norm"),
    *("prod", "squeeze", "strided_slice", "topk", "unbind", "unsqueeze", "unstack"),
}
"""Ops that work along some axes, and treat the positions on all others alike."""

ON_LISTS = ("array_length", "array_read", "array_to_tensor", "array_write", "create_array", "slice_array_dense")
"""The ops on a list of tensors that can grow."""

MASKING = {
    *("add", "clip", "concat", "expand", "full_like", "full_with_tensor", "index_put", "masked_fill", "maximum"),
    *("minimum", "pad", "pad3d", "set_value", "set_value_with_tensor", "slice", "subtract", "tile", "tril", "triu"),
    *("equal", "greater_equal", "greater_than", "less_equal", "less_than", "not_equal", "where"),
}
"""Ops in which a huge constant is usually a mask or a bound, so that any large number does the same."""

RANDOM = {
    *("bernoulli", "binomial", "class_center_sample", "dirichlet", "exponential", "gaussian", "gumbel_softmax"),
    *("multinomial", "poisson", "randint", "randperm", "top_p_sampling", "truncated_gaussian_random", "uniform"),
    *("gaussian_inplace", "standard_gamma", "uniform_inplace", "uniform_random_batch_size_like"),
}
TRAINING = {
    *("accuracy", "adagrad", "adam", "adamw", "auc", "ctc_align", "hsigmoid_loss", "kldiv_loss", "log_loss"),
    *("margin_cross_entropy", "momentum", "nll_loss", "rmsprop", "sgd", "sync_batch_norm", "warpctc", "yolo_loss"),
}
