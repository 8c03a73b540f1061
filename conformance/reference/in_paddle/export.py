"""Saves a layer or function as an inference model. It runs in the caller's process, which has imported Paddle."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import paddle

from conformance.errors import BadInput, gist_of
from conformance.precision import Array, is_float


class _Wrapper(paddle.nn.Layer):
    """Paddle rewrites the `forward` of the layer that it saves. This keeps it from rewriting the user's."""

    def __init__(self, body: Callable[..., Any]) -> None:
        super().__init__()
        self.body = body
        self.used_layers = paddle.nn.LayerList(_layers_used_by(body))

    def forward(self, inputs: list[Any]) -> Any:
        return self.body(*inputs)


def save(layer_or_function: Callable[..., Any], inputs: Mapping[str, Array], folder: Path) -> Path:
    """Save it in evaluation mode, for inputs of these shapes, and return the model's prefix."""
    name = getattr(layer_or_function, "__name__", type(layer_or_function).__name__)
    prefix = folder / (re.sub(r"\W", "", name)[:50] or "function")
    specs = [
        paddle.static.InputSpec(array.shape, "float32" if is_float(array.dtype.name) else array.dtype.name, input_name)
        for input_name, array in inputs.items()
    ]
    wrapper = _Wrapper(layer_or_function)
    modes = [(layer, layer.training) for layer in wrapper.sublayers()]
    static = paddle.jit.to_static(wrapper, input_spec=[specs], full_graph=True)
    try:
        for layer in wrapper.sublayers(include_self=True):
            layer.training = False
        # Paddle saves only the tensors that the layer owns, and a function may use others.
        owned = {tensor.name for tensor in wrapper.to_static_state_dict().values()}
        for index, tensor in enumerate(static.forward.concrete_program.parameters[0]):
            if tensor.name not in owned:
                is_parameter = isinstance(tensor, paddle.base.framework.EagerParamBase)
                register = wrapper.add_parameter if is_parameter else wrapper.register_buffer
                register(f"used_tensor_{index}", tensor)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "no variable in your model")
            paddle.jit.save(static, str(prefix))
    except Exception as error:
        cause = gist_of(str(error).strip().rpartition("\n\n")[2])
        raise BadInput(f"Paddle cannot save {name} for these inputs: {type(error).__name__}: {cause}") from error
    finally:
        static.forward.rollback()
        for layer, training in modes:
            layer.training = training
    return prefix


def _layers_used_by(function: Callable[..., Any]) -> list[Any]:
    """Return the layers that a function names, or whose method it is, so that they too are put in evaluation mode."""
    used = [getattr(function, "__self__", None)]
    if inspect.isfunction(function):
        names = inspect.getclosurevars(function)
        used += [*names.nonlocals.values(), *names.globals.values()]
    return [value for value in used if isinstance(value, paddle.nn.Layer)]
