"""A tensor of the ONNX graph that supports Python's operators."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from conformance.precision import is_float

_IDENTITY_ELEMENTS = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}
"""The right operand that leaves the left one unchanged, so that no node is needed."""


def _operator(kind: str, swapped: bool = False) -> Callable[["Term", Any], "Term"]:
    """Return a method that adds the binary ONNX op `kind`. With `swapped`, the term is the right operand."""

    def apply(self: "Term", other: Any) -> "Term":
        if isinstance(other, int | float):
            if not swapped and other == _IDENTITY_ELEMENTS.get(kind):
                return self
            other = self.like(other)
        if swapped:
            return self.graph.op(kind, other, self)
        return self.graph.op(kind, self, other)

    return apply


@dataclass(frozen=True, eq=False)
class Term:
    """A tensor in a `Graph`. Operators add ONNX nodes, and a Python number as an operand takes the term's dtype."""

    graph: Any
    name: str
    dtype: str

    __array_ufunc__ = None  # makes NumPy defer to the term's operator in `array + term`

    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__ = _operator("Sub")
    __rsub__ = _operator("Sub", swapped=True)
    __truediv__ = _operator("Div")
    __rtruediv__ = _operator("Div", swapped=True)
    __lt__ = _operator("Less")
    __le__ = _operator("LessOrEqual")
    __gt__ = _operator("Greater")
    __ge__ = _operator("GreaterOrEqual")
    __and__ = _operator("And")
    __or__ = _operator("Or")
    equals = _operator("Equal")
    at_least = _operator("Max")
    at_most = _operator("Min")

    def __floordiv__(self, other: Any) -> "Term":
        return (self / other)._whole()

    def __rfloordiv__(self, other: Any) -> "Term":
        return (other / self)._whole()

    def _whole(self) -> "Term":
        """ONNX rounds a quotient of integers toward zero, so `//` matches Python's only if neither is negative."""
        return self.then("Floor") if is_float(self.dtype) else self

    def __neg__(self) -> "Term":
        return self.then("Neg")

    def __invert__(self) -> "Term":
        return self.then("Not")

    def then(self, kind: str, *others: Any, **attributes: Any) -> "Term":
        """Apply the ONNX op `kind`, with this term as its first input."""
        return self.graph.op(kind, self, *others, **attributes)

    def to(self, dtype: str) -> "Term":
        """Cast the term to `dtype`."""
        return self.graph.cast(self, dtype)

    def like(self, number: float) -> "Term":
        """Return `number` as a scalar constant of this term's dtype."""
        return self.graph.constant(number, self.dtype)

    def where(self, condition: "Term", otherwise: Any) -> "Term":
        """Select this term where `condition` is true, and `otherwise` elsewhere."""
        if isinstance(otherwise, int | float):
            otherwise = self.like(otherwise)
        if self.dtype == "bool":  # ONNX Runtime cannot select booleans
            return self.to("int32").where(condition, self.graph.cast(otherwise, "int32")).to("bool")
        return condition.then("Where", self, otherwise)

    def unfused(self) -> "Term":
        """Return the same numbers from a kernel of their own, as `onnx_tools/barriers.py` does."""
        return self.then("Unsqueeze", [0]).then("CumSum", 0).then("Squeeze", [0])

    def reshape(self, *extents: Any) -> "Term":
        """Reshape to `extents`, each an integer or a term. As in Paddle, 0 copies an extent and -1 is inferred."""
        return self.then("Reshape", self.graph.ints(list(extents)))
