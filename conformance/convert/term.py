"""A tensor of the ONNX graph, with Python's arithmetic."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any


def _operator(kind: str, swapped: bool = False) -> Callable[["Term", Any], "Term"]:
    def apply(self: "Term", other: Any) -> "Term":
        if isinstance(other, int | float):
            if not swapped and other == {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}.get(kind):
                return self
            other = self.like(other)
        return self.graph.op(kind, *((other, self) if swapped else (self, other)))

    return apply


@dataclass(frozen=True, eq=False)
class Term:
    """A number on the other side of an operator takes the term's dtype."""

    graph: Any
    name: str
    dtype: str

    __array_ufunc__ = None  # an array on the left leaves the operator to the term

    __add__ = __radd__ = _operator("Add")
    __mul__ = __rmul__ = _operator("Mul")
    __sub__, __rsub__ = _operator("Sub"), _operator("Sub", swapped=True)
    __truediv__, __rtruediv__ = _operator("Div"), _operator("Div", swapped=True)
    __floordiv__, __rfloordiv__ = __truediv__, __rtruediv__
    """Of integers. It rounds toward zero, and so is Python's only where neither side is negative."""
    __lt__, __le__ = _operator("Less"), _operator("LessOrEqual")
    __gt__, __ge__ = _operator("Greater"), _operator("GreaterOrEqual")
    __and__, __or__ = _operator("And"), _operator("Or")
    equals, at_least, at_most = _operator("Equal"), _operator("Max"), _operator("Min")

    def __neg__(self) -> "Term":
        return self.then("Neg")

    def __invert__(self) -> "Term":
        return self.then("Not")

    def then(self, kind: str, *others: Any, **attributes: Any) -> "Term":
        return self.graph.op(kind, self, *others, **attributes)

    def to(self, dtype: str) -> "Term":
        return self.graph.cast(self, dtype)

    def like(self, number: float) -> "Term":
        return self.graph.constant(number, self.dtype)

    def where(self, condition: "Term", otherwise: Any) -> "Term":
        """The term where `condition` holds."""
        return condition.then("Where", self, self.like(otherwise) if isinstance(otherwise, int | float) else otherwise)

    def reshape(self, *extents: Any) -> "Term":
        """An extent is an integer or a term. As in Paddle, 0 keeps one and -1 takes the rest."""
        return self.then("Reshape", self.graph.ints(list(extents)))
