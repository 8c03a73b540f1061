"""Reads a Python file's structure: the function that each place is in, and the places that must not be mutated."""

import ast
import io
import itertools
import re
import tokenize
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from conformance.mutate.mutant import Edit, Scope

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_PROSE = re.compile(r"[A-Za-z]{2,} [a-z]{2,}")
"""Two words in a row. An f-string that has them is taken for a message."""


class PythonSource:
    def __init__(self, text: str) -> None:
        self.text = text
        self.tree = ast.parse(text)
        self._lines = text.split("\n")
        self._line_starts = [0, *itertools.accumulate(len(line) + 1 for line in self._lines)]
        self._inert = [self.span(node) for parent in ast.walk(self.tree) for node in _inert_parts(parent)]
        while more := [span for span in self._message_helpers() if span not in self._inert]:
            self._inert += more
        self.code = self._without_comments()
        """The text with spaces in place of its comments."""

    def offset(self, line: int, column: int) -> int:
        """Return the index in the text of a line, counted from 1, and a column in characters."""
        return self._line_starts[line - 1] + column

    def span(self, node: Any) -> tuple[int, int]:
        """Return the indices in the text at which a node of the syntax tree starts and ends."""
        start = self._offset_of_byte(node.lineno, node.col_offset)
        end = self._offset_of_byte(node.end_lineno, node.end_col_offset)
        return start, end

    def is_inert(self, edit: Edit) -> bool:
        """Return whether the edit lies in an annotation or a message, where it cannot change behaviour."""
        return self._is_inert(edit.start, edit.end)

    def scope_of(self, edit: Edit) -> Scope:
        names: list[str] = []
        function_lines = statement_lines = range(0)
        for parent, node in itertools.pairwise(self._path_to(edit.start)):
            is_in_body = isinstance(parent, (*_FUNCTIONS, ast.ClassDef)) and node in parent.body
            if is_in_body:
                names.append(parent.name)
            if is_in_body and not isinstance(parent, ast.ClassDef):
                function_lines = range(parent.body[0].lineno, parent.end_lineno + 1)
            if isinstance(parent, ast.Lambda) and node is parent.body:
                function_lines = statement_lines = _lines_of(node)
            elif isinstance(node, ast.stmt) and function_lines:
                statement_lines = _lines_of(node)
        return Scope(".".join(names), function_lines, statement_lines)

    def _is_inert(self, start: int, end: int) -> bool:
        return any(first <= start and end <= last for first, last in self._inert)

    def _message_helpers(self) -> Iterator[tuple[int, int]]:
        """Yield the spans of the local variables, private constants and private functions that only messages read."""
        functions = [node for node in ast.walk(self.tree) if isinstance(node, ast.FunctionDef)]
        for scope in (self.tree, *functions):
            reads = defaultdict(list)
            for node in ast.walk(scope):
                if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
                    reads[node.id].append(node)
            for statement in self.tree.body if scope is self.tree else ast.walk(scope):
                match statement:
                    case ast.Assign([ast.Name(name)]) | ast.FunctionDef(name=name, decorator_list=[]) if reads[name]:
                        is_private = scope is not self.tree or name.startswith("_")
                        if is_private and all(self._is_inert(*self.span(read)) for read in reads[name]):
                            yield self.span(statement)

    def _path_to(self, offset: int) -> list[Any]:
        """Return the nodes that hold the offset, from the module inward. A decorator is outside its function."""
        path: list[Any] = [self.tree]
        while inner := [node for node in _placed_children(path[-1]) if self._holds(node, offset)]:
            path.append(inner[0])
        return path

    def _holds(self, node: Any, offset: int) -> bool:
        start, end = self.span(node)
        for decorator in getattr(node, "decorator_list", ()):
            start = min(start, self.offset(decorator.lineno, 0))
        return start <= offset < end

    def _offset_of_byte(self, line: int, column: int) -> int:
        return self.offset(line, len(self._lines[line - 1].encode()[:column].decode(errors="ignore")))

    def _without_comments(self) -> str:
        characters = list(self.text)
        for token in tokenize.generate_tokens(io.StringIO(self.text).readline):
            if token.type == tokenize.COMMENT:
                characters[self.offset(*token.start) : self.offset(*token.end)] = " " * len(token.string)
        return "".join(characters)


def _placed_children(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the node's children, looking through those that have no place in the text, such as a `case` block."""
    for child in ast.iter_child_nodes(node):
        if hasattr(child, "lineno"):
            yield child
        else:
            yield from _placed_children(child)


def _lines_of(node: Any) -> range:
    decorators = getattr(node, "decorator_list", ())
    return range(min(each.lineno for each in (node, *decorators)), node.end_lineno + 1)


def _inert_parts(node: ast.AST) -> list[Any]:
    """Return the parts of the node that only describe types, or only word a message."""
    match node:
        case ast.arg(annotation=part) | ast.AnnAssign(annotation=part) | ast.FunctionDef(returns=part) if part:
            return [part]
        case ast.Raise(exc=ast.Call(args=arguments)):
            return arguments
        case ast.Assert(msg=message) if message:
            return [message]
        case ast.JoinedStr(values=parts):
            texts = [str(part.value) for part in parts if isinstance(part, ast.Constant)]
            return [node] if any(map(_PROSE.search, texts)) else []
        case ast.Call(func=ast.Name("TypeVar" | "ParamSpec" | "print")):
            return [node]
        case ast.Expr(value=ast.Call(func=ast.Name("print"))) | ast.If(test=ast.Name("TYPE_CHECKING"), orelse=[]):
            return [node]
    return []
