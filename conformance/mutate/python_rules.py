"""The changes that are made to Python code: cosmic-ray's operators, and a few that it lacks."""

import ast
import copy
import re
from collections.abc import Iterator
from functools import cache
from typing import Any

from conformance.errors import BadInput
from conformance.mutate.mutant import Edit, Mutant, SourceFile, mutants_of
from conformance.mutate.python_source import PythonSource

# cosmic-ray can replace any operator with any other. Most of those, such as `+` with `<<`, only raise a TypeError, and
# would flatter the score. These are the ones that a person might write by mistake.
_BINARY = (
    *("Add_Sub", "Add_Mul", "Sub_Add", "Mul_Add", "Mul_Div", "Div_Mul", "Div_FloorDiv", "FloorDiv_Mul"),
    *("FloorDiv_Mod", "Mod_FloorDiv", "Mod_Add", "Pow_Mul", "LShift_RShift", "RShift_LShift"),
    *("BitAnd_BitOr", "BitOr_BitAnd", "BitXor_BitOr"),
)
_COMPARISONS = (
    *("Lt_LtE", "Lt_Gt", "LtE_Lt", "LtE_GtE", "Gt_GtE", "Gt_Lt", "GtE_Gt", "GtE_LtE"),
    *("Eq_NotEq", "NotEq_Eq", "Is_IsNot", "IsNot_Is"),
)
_OPERATORS = (
    *(f"ReplaceBinaryOperator_{change}" for change in _BINARY),
    *(f"ReplaceComparisonOperator_{change}" for change in _COMPARISONS),
    *(f"ReplaceUnaryOperator_Delete_{operator}" for operator in ("USub", "Invert", "Not")),
    *("AddNot", "ReplaceTrueWithFalse", "ReplaceFalseWithTrue", "ReplaceAndWithOr", "ReplaceOrWithAnd"),
    *("ReplaceBreakWithContinue", "ReplaceContinueWithBreak", "NumberReplacer", "ZeroIterationForLoop"),
)

_NAME_PAIRS = [("min", "max"), ("any", "all"), ("floor", "ceil"), ("at_least", "at_most")]
_OTHER_NAME = {**dict(_NAME_PAIRS), **{second: first for first, second in _NAME_PAIRS}, "wide": "term"}
"""For a function or method. `wide` to `term` computes in half precision where fp32 was meant."""

_STRING_PAIRS = [("Min", "Max"), ("Floor", "Ceil"), ("Add", "Sub"), ("Mul", "Div"), ("And", "Or")]
_STRING_PAIRS += [("Less", "LessOrEqual"), ("Greater", "GreaterOrEqual")]
_OTHER_STRING = {
    **dict(_STRING_PAIRS),
    **{second: first for first, second in _STRING_PAIRS},
    "Round": "Floor",
    "float32": "float16",
}
"""For the name of an ONNX op, or of a dtype."""

_COMMA = re.compile(r"\s*,\s*")


def mutants(file: SourceFile) -> list[Mutant]:
    source = PythonSource(file.text)
    edits = [edit for edit in (*_cosmic_ray_edits(source), *_own_edits(source)) if not source.is_inert(edit)]
    return mutants_of(file, source.code, edits, source.scope_of)


@cache
def _operators() -> list[Any]:
    try:
        from cosmic_ray.plugins import get_operator
    except ImportError:
        raise BadInput(
            "mutating Python code needs cosmic-ray: install the extra `mutate`, or pass --kind kernel"
        ) from None
    return [get_operator(f"core/{name}")() for name in _OPERATORS]


def _cosmic_ray_edits(source: PythonSource) -> Iterator[Edit]:
    operators = _operators()
    from cosmic_ray.ast import ast_nodes
    from parso import parse

    for node in ast_nodes(parse(source.text)):
        for operator in operators:
            for index, _ in enumerate(operator.mutation_positions(node)):
                own_copy = copy.deepcopy(node, {id(node.parent): node.parent})  # an operator changes its argument
                changed = operator.mutate(own_copy, index).get_code(include_prefix=False)
                edit = _difference(source, node, changed)
                if not _makes_first_index_last(source, edit):
                    yield edit


def _difference(source: PythonSource, node: Any, changed: str) -> Edit:
    """Return the edit that turns a node of parso's tree into `changed`, less the lines' common start and end."""
    original = node.get_code(include_prefix=False)
    start = source.offset(*node.start_pos)
    if node.type == "number":
        return Edit(start, start + len(original), changed.strip())
    head = _common_length(original, changed)
    tail = _common_length(original[head:][::-1], changed[head:][::-1])
    return Edit(start + head, start + len(original) - tail, changed[head : len(changed) - tail])


def _common_length(first: str, second: str) -> int:
    differences = (index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other)
    return next(differences, min(len(first), len(second)))


def _makes_first_index_last(source: PythonSource, edit: Edit) -> bool:
    """Return whether the edit turns `items[0]` into `items[-1]`, which is no slip by one. `items[1]` is still tried."""
    return edit.replacement == "-1" and bool(re.fullmatch(r"[\w\])]\[0\]", source.text[edit.start - 2 : edit.end + 1]))


def _own_edits(source: PythonSource) -> Iterator[Edit]:
    # Before Python 3.12, the nodes inside an f-string have no reliable place.
    f_strings = [node for node in ast.walk(source.tree) if isinstance(node, ast.JoinedStr)]
    in_f_strings = {inner for node in f_strings for inner in ast.walk(node)}
    for node in ast.walk(source.tree):
        if node not in in_f_strings:
            yield from _swap_name(source, node)
            yield from _negate_membership(source, node)
            yield from _drop_step(source, node)
            yield from _drop_keyword(source, node)
            yield from _drop_name_from_table(source, node)
            yield from _drop_statement(source, node)


def _swap_name(source: PythonSource, node: ast.AST) -> Iterator[Edit]:
    match node:
        case ast.Name(name) | ast.Attribute(attr=name) if name in _OTHER_NAME:
            end = source.span(node)[1]
            yield Edit(end - len(name), end, _OTHER_NAME[name])
        case ast.Constant(str(text)) if text in _OTHER_STRING:
            yield Edit(*source.span(node), f'"{_OTHER_STRING[text]}"')


def _negate_membership(source: PythonSource, node: ast.AST) -> Iterator[Edit]:
    match node:
        case ast.Compare(left, [ast.In() | ast.NotIn()], [right]):
            start = source.span(left)[1]
            end = source.span(right)[0]
            if found := re.compile(r"(not\s+)?in").search(source.code, start, end):
                yield Edit(*found.span(), "in" if found[1] else "not in")


def _drop_step(source: PythonSource, node: ast.AST) -> Iterator[Edit]:
    """Leave out a clamp or a unary ONNX op: `x.at_least(0)` and `x.then("Abs")` become `x`."""
    match node:
        case ast.Call(ast.Attribute(attr="then" | "at_least" | "at_most") as method, [_], []):
            dot = source.code.rindex(".", *source.span(method))
            yield Edit(dot, source.span(node)[1], "")


def _drop_keyword(source: PythonSource, node: ast.AST) -> Iterator[Edit]:
    """Leave out a keyword argument, such as an attribute of an ONNX node. `True` and `False` are flipped instead."""
    for keyword in node.keywords if isinstance(node, ast.Call) else ():
        is_flag = isinstance(keyword.value, ast.Constant) and isinstance(keyword.value.value, bool)
        if not is_flag:
            yield _removal(source, *source.span(keyword))


def _drop_name_from_table(source: PythonSource, node: ast.AST) -> Iterator[Edit]:
    """Leave out one entry of a collection of strings, of a dict with strings as keys, or of a decorator's names."""
    match node:
        case ast.Tuple([first, second]) if _are_names([first, second]):
            for kept in (first, second):
                yield Edit(source.span(first)[0], source.span(second)[1], source.text[slice(*source.span(kept))] + ",")
        case ast.Tuple(names) | ast.List(names) | ast.Set(names) if _are_names(names):
            yield from (_removal(source, *source.span(name)) for name in names)
        case ast.Dict(keys, values):
            for key, value in zip(keys, values, strict=True):
                if _is_name(key):
                    yield _removal(source, source.span(key)[0], source.span(value)[1])
        case ast.FunctionDef(decorator_list=[ast.Call(args=names), *_]) if _are_names(names):
            yield from (_removal(source, *source.span(name)) for name in names)


def _drop_statement(source: PythonSource, node: ast.AST) -> Iterator[Edit]:
    """Leave out a call, a `raise`, an update or an early `return`. Without a first assignment, nothing would run."""
    dropped: list[ast.AST] = []
    match node:
        case ast.Expr(ast.Call()) | ast.Raise() | ast.AugAssign() | ast.Assign([ast.Attribute() | ast.Subscript()]):
            dropped = [node]
        case ast.If(body=[*_, ast.Return() as early_return], orelse=[]):
            dropped = [early_return]
        case ast.FunctionDef():
            dropped = list(_reassignments(node))
    for statement in dropped:
        yield Edit(*source.span(statement), "pass")


def _reassignments(function: ast.FunctionDef) -> Iterator[ast.Assign]:
    """Yield the assignments, at any depth, to a name that a parameter or the function's own block has bound before."""
    bound = {argument.arg for argument in ast.walk(function.args) if isinstance(argument, ast.arg)}

    def visit(block: list[ast.stmt], bound: set[str]) -> Iterator[ast.Assign]:
        for statement in block:
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                stored = [each for each in ast.walk(statement) if isinstance(each, ast.Name)]
                names = {each.id for each in stored if isinstance(each.ctx, ast.Store)}
                if isinstance(statement, ast.Assign) and names and names <= bound:
                    yield statement
                bound = bound | names
            elif isinstance(statement, ast.If | ast.For | ast.While | ast.With | ast.Try):
                yield from visit(statement.body, bound)
                yield from visit(getattr(statement, "orelse", []), bound)

    return visit(function.body, bound)


def _removal(source: PythonSource, start: int, end: int) -> Edit:
    """Return the edit that removes an item of a list, with the comma after it."""
    comma = _COMMA.match(source.code, end)
    return Edit(start, end + len(comma[0].partition("\n")[0]) if comma else end, "")


def _is_name(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Constant) and isinstance(node.value, str)


def _are_names(nodes: list[ast.expr]) -> bool:
    return len(nodes) > 1 and all(map(_is_name, nodes))
