"""The changes that are made to CUDA code. They need no library, since a GPU host may not be able to install one."""

import itertools
import re
from collections.abc import Iterator

from conformance.mutate.cuda_source import CudaSource, Token
from conformance.mutate.mutant import Edit, Mutant, SourceFile, mutants_of

_BINARY = {
    **{"+": ["-"], "-": ["+"], "*": ["+"], "/": ["*"], "%": ["/"], "<<": [">>"], ">>": ["<<"]},
    **{"<": ["<=", ">"], "<=": ["<", ">="], ">": [">=", "<"], ">=": [">", "<="], "==": ["!="], "!=": ["=="]},
    **{"&&": ["||"], "||": ["&&"], "&": ["|"], "|": ["&"], "^": ["|"]},
    **{"+=": ["="], "-=": ["="], "*=": ["="], "/=": ["="]},
}
_NAME_PAIRS = [("min", "max"), ("fminf", "fmaxf"), ("floorf", "ceilf"), ("rintf", "roundf"), ("true", "false")]
_NAME_PAIRS += [("break", "continue")]
_OTHER_NAME = {**dict(_NAME_PAIRS), **{second: first for first, second in _NAME_PAIRS}}
_OTHER_MEMBER = {"x": "y", "y": "x", "z": "w", "w": "z"}

_NOT_OPERANDS = ("return", "else", "case", "const", "void", "char", "short", "int", "long", "unsigned", "float", "auto")
_TEMPLATE_ARGUMENTS = re.compile(r"(?:template\s*|\w)<[\w\s:,]*[*&]*>")
_INTEGER = re.compile(r"(0x[0-9a-f]+|[1-9]\d*|0)([ul]*)", re.IGNORECASE)
_FLOAT = re.compile(r"((?:\d+\.\d*|\.\d+|\d+)(?:e[-+]?\d+)?)(f?)", re.IGNORECASE)
_NOT_CALLS = ("if", "for", "while", "switch", "return", "static_assert")


def mutants(file: SourceFile) -> list[Mutant]:
    source = CudaSource(file.text)
    return mutants_of(file, source.code, _edits(source), source.scope_of)


def _edits(source: CudaSource) -> Iterator[Edit]:
    brackets = {index for found in _TEMPLATE_ARGUMENTS.finditer(source.code) for index in range(*found.span())}
    tokens = source.tokens
    for index in range(1, len(tokens) - 1):
        previous, token, following = tokens[index - 1 : index + 2]
        if token.kind == "symbol" and token.start in brackets:
            continue
        for replacement in _replacements(previous, token, following):
            yield Edit(token.start, token.end, replacement)
        if previous.text in (";", "{", "}", ")", "else") and (end := _end_of_call_statement(tokens, index)):
            yield Edit(token.start, end, ";")


def _replacements(previous: Token, token: Token, following: Token) -> list[str]:
    if token.kind == "number":
        return _neighbours(token.text)
    if token.kind == "name":
        others = _OTHER_MEMBER if previous.text == "." else _OTHER_NAME
        return [others[token.text]] if token.text in others else []
    follows_operand = previous.text in (")", "]") or (previous.kind != "symbol" and previous.text not in _NOT_OPERANDS)
    if not follows_operand:
        return [""] if token.text in ("-", "!", "~") else []
    is_spaced_evenly = (previous.end == token.start) == (token.end == following.start)
    if token.text in ("*", "&") and not is_spaced_evenly:  # as in `T* x`
        return []
    return _BINARY.get(token.text, [])


def _neighbours(number: str) -> list[str]:
    """Return the literals that are one more and one less, with the same suffix. None of them is negative."""
    if integer := _INTEGER.fullmatch(number):
        value = int(integer[1], 0)
        return [f"{other}{integer[2]}" for other in (value + 1, value - 1) if other >= 0]
    if real := _FLOAT.fullmatch(number):
        return [f"{other}{real[2]}" for other in (float(real[1]) + 1, float(real[1]) - 1) if other >= 0]
    return []


def _end_of_call_statement(tokens: list[Token], index: int) -> int | None:
    """If a statement such as `__syncthreads();` or `asm volatile(...);` starts at `index`, return where it ends."""
    if tokens[index].kind != "name" or tokens[index].text in _NOT_CALLS:
        return None
    rest = tokens[index + 1 :]
    if rest[0].text == "volatile":
        rest = rest[1:]
    while len(rest) > 2 and rest[0].text in (".", "->"):
        rest = rest[2:]
    depth = 0
    for token, following in itertools.pairwise(rest):
        depth += (token.text == "(") - (token.text == ")")
        if not depth:
            return following.end if (token.text, following.text) == (")", ";") else None
    return None
