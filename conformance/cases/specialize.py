"""Rewrites a record's syntax tree as it reads when some axes have known values.

A record that gains an axis also gains code that reads it. With the axis's first value written in, and the branches that
this decides removed, the code is what it was before. So the cases that it had before keep their definitions.
"""

import ast
import copy
from collections.abc import Collection, Mapping
from typing import Any


def specialized(tree: ast.AST, values: Mapping[str, Any], setups: Collection[str], as_arguments: bool) -> ast.AST:
    """Return a copy of `tree` with each of `values` in place of the reads of its axis.

    `setups` has the names of the variables that hold the case. With `as_arguments`, the function gets the axes as
    arguments, as the function of `unary` does.
    """
    return _Specializer(values, setups, as_arguments).visit(copy.deepcopy(tree))


def names_in(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


class _Specializer(ast.NodeTransformer):
    def __init__(self, values: Mapping[str, Any], setups: Collection[str], as_arguments: bool) -> None:
        self._values = values
        self._setups = setups
        self._as_arguments = as_arguments
        self._replacements = 0

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if isinstance(node.value, ast.Name) and node.value.id in self._setups and node.attr in self._values:
            return self._literal(node.attr)
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._literal(node.id) if self._as_arguments and node.id in self._values else node

    def visit_arg(self, node: ast.arg) -> ast.AST | None:
        return None if self._as_arguments and node.arg in self._values else node

    def visit_If(self, node: ast.If) -> Any:
        return self._taken_branch(node)

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        return self._taken_branch(node)

    def visit_keyword(self, node: ast.keyword) -> ast.AST | None:
        """Remove `**{}`, which is what remains of an optional argument that is not passed."""
        self.generic_visit(node)
        is_empty = node.arg is None and isinstance(node.value, ast.Dict) and not node.value.keys
        return None if is_empty else node

    def _literal(self, axis: str) -> ast.AST:
        self._replacements += 1
        text = repr(self._values[axis])
        try:
            return ast.parse(text, mode="eval").body
        except SyntaxError:  # the value is an object that has no literal
            return ast.Name(axis)

    def _taken_branch(self, node: ast.If | ast.IfExp) -> Any:
        """Return the branch that is taken if the known values decide the condition, and otherwise the whole node."""
        replacements_before = self._replacements
        node.test = self.visit(node.test)
        is_decided = self._replacements > replacements_before and not names_in(node.test)
        self.generic_visit(node)
        if not is_decided:
            return node
        try:
            is_true = eval(ast.unparse(node.test), {"__builtins__": {}})  # it holds only literals and operators
        except (ArithmeticError, AttributeError, LookupError, TypeError):  # an outer condition must rule it out
            return node
        return node.body if is_true else node.orelse
