"""Reads a CUDA file's structure: its tokens, its functions, and the regions that the preprocessor keeps or drops."""

import itertools
import re
from collections.abc import Iterator
from typing import NamedTuple

from conformance.mutate.mutant import Edit, Scope

_STRING = r"""(?:"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')"""
_STRING_OR_COMMENT = re.compile(rf"{_STRING}|(?P<comment>//[^\n]*|/\*.*?\*/)", re.DOTALL)
_DIRECTIVE = re.compile(r"^[ \t]*#[ \t]*(?P<name>\w+)(?:\\\n|[^\n])*", re.MULTILINE)
_MACRO_HEAD = re.compile(r"[ \t]*#[ \t]*define[ \t]+\w+(\([^)]*\))?")
_CONDITIONALS = ("if", "ifdef", "ifndef", "elif", "else", "endif")
_TOKEN = re.compile(
    rf"(?P<string>{_STRING})"
    r"|(?P<number>\.?\d(?:[eEpP][-+]|[\w.])*)"
    r"|(?P<name>\w+)"
    r"|(?P<symbol><<=|>>=|->|::|\+\+|--|&&|\|\||<<|>>|[-+*/%&|^<>=!]=|[^\s\\])"
)
_ATTRIBUTES = ("__launch_bounds__", "__cluster_dims__", "__align__", "alignas", "__attribute__")
_MARKER = "the preprocessor keeps region"


class Token(NamedTuple):
    kind: str
    """`string`, `number`, `name` or `symbol`."""
    text: str
    start: int
    end: int


class Function(NamedTuple):
    name: str
    start: int
    end: int
    is_kernel: bool


class CudaSource:
    def __init__(self, text: str) -> None:
        self.text = text
        self.code = _STRING_OR_COMMENT.sub(lambda found: _blank(found[0]) if found["comment"] else found[0], text)
        """The text with spaces in place of its comments."""
        self.tokens = _tokens(_DIRECTIVE.sub(_macro_body, self.code))
        """Those of the code and of macros' bodies. Other directives have none."""
        self._functions = list(_functions(_tokens(_DIRECTIVE.sub(lambda found: _blank(found[0]), self.code))))
        self.kernels = {function.name for function in self._functions if function.is_kernel}
        """The names of the `__global__` functions."""
        conditionals = [found for found in _DIRECTIVE.finditer(self.code) if found["name"] in _CONDITIONALS]
        self._region_starts = [0, *(found.start() + len(found[0].rstrip()) for found in conditionals)]

    def function_at(self, offset: int) -> Function | None:
        return next((function for function in self._functions if function.start <= offset < function.end), None)

    def scope_of(self, edit: Edit) -> Scope:
        function = self.function_at(edit.start)
        return Scope(function.name if function else "")

    def region_at(self, offset: int) -> int:
        """Return the number of the region that holds the offset. Each `#if`, `#else` and the like starts a new one."""
        return sum(start <= offset for start in self._region_starts) - 1

    def with_markers(self, label: int) -> str:
        """Return the code with a `#warning` at the start of each region, so that a compiler names those it keeps."""
        regions = [self.code[start:end] for start, end in itertools.pairwise([*self._region_starts, len(self.code)])]
        return "".join(f"\n#warning {_MARKER} {label} {index}\n{region}" for index, region in enumerate(regions))


def marked_regions(log: str) -> set[tuple[int, int]]:
    """Return the label and the number of each region that a compiler's log names."""
    return {(int(label), int(index)) for label, index in re.findall(rf"{_MARKER} (\d+) (\d+)", log)}


def _blank(text: str) -> str:
    return re.sub(r"[^\n]", " ", text)


def _macro_body(directive: re.Match[str]) -> str:
    """Return the directive with all of it blank but the body of a macro."""
    head = _MACRO_HEAD.match(directive[0])
    return _blank(head[0]) + directive[0][head.end() :] if head else _blank(directive[0])


def _tokens(code: str) -> list[Token]:
    return [Token(str(found.lastgroup), found[0], *found.span()) for found in _TOKEN.finditer(code)]


def _functions(tokens: list[Token]) -> Iterator[Function]:
    """Yield each outermost block that follows a name and its parameters. So methods are found, and lambdas are not."""
    head: list[Token] = []
    name = None
    depth = 0
    for token in tokens:
        if depth:
            depth += (token.text == "{") - (token.text == "}")
            if not depth and name:
                yield Function(name, head[0].start, token.end, any(each.text == "__global__" for each in head))
                head = []
        elif token.text == "{" and (name := _declared_name(head)):
            depth = 1
        elif token.text in ("{", "}", ";"):
            head = []
        else:
            head.append(token)


def _declared_name(head: list[Token]) -> str | None:
    """Return the name of the function that the tokens declare, or None if they declare something else."""
    for token, following in itertools.pairwise(head):
        if token.text == "=":
            return None
        if token.kind == "name" and following.text == "(" and token.text not in _ATTRIBUTES:
            return token.text
    return None
