"""Prints reference.md from the code's own docstrings: `python .ci/write_reference.py > docs/reference.md`."""

import ast
import dataclasses
import inspect
import itertools
import re
from collections.abc import Iterator

from conformance import errors, ops
from conformance.checks import result
from conformance.convert.graph import Graph
from conformance.convert.term import Term
from conformance.plugin.base import Plugin


def described(kind: type) -> Iterator[str]:
    """Yield the docstring of a dataclass, and a line for each of its own fields that has one."""
    yield from (inspect.cleandoc(kind.__doc__ or ""), "")
    names, undescribed = {field.name for field in dataclasses.fields(kind)}, []
    [definition] = ast.parse(inspect.getsource(kind)).body
    for first, second in itertools.pairwise([*ast.iter_child_nodes(definition), None]):
        if isinstance(first, ast.AnnAssign) and (name := ast.unparse(first.target)) in names:
            if isinstance(second, ast.Expr):
                yield f"- `{name}`: {' '.join(ast.literal_eval(second.value).split())}"
            elif not any(hasattr(base, name) or name in inspect.get_annotations(base) for base in kind.__bases__):
                undescribed.append(f"`{name}`")
    yield from [f"- also {', '.join(undescribed)}", ""] if undescribed else [""]


def methods(kind: type, *names: str) -> Iterator[str]:
    yield from (f"### `{kind.__name__}`", "", inspect.cleandoc(kind.__doc__ or ""), "")
    for name in names:
        method = getattr(kind, name)
        parameters = (each for each in inspect.signature(method).parameters.values() if each.name != "self")
        listed = ", ".join(str(each.replace(annotation=each.empty)) for each in parameters)
        yield f"- `{name}({listed})`: {' '.join(method.__doc__.split())}"
    yield ""


def page() -> Iterator[str]:
    yield from ("# Records, converters, plugins and results", "", "`.ci/write_reference.py` generates this page.", "")
    yield from ("## The arguments of `op`", "", re.sub(r"\n(?=`\w+` )", "\n- ", inspect.getdoc(ops.op) or ""), "")
    for kind in (ops.Fixed, ops.Invalid):
        yield from (f"### `{kind.__name__}`", "", *described(kind))
    yield from ("## Variants", "", *described(ops.Variant))
    for name in sorted(ops.__all__):
        if inspect.isclass(kind := vars(ops).get(name)) and ops.Variant in kind.__mro__[1:]:
            yield from (f"### `{name}`", "", *([f"Its marker is `{kind.mark}`."] if kind.mark else []))
            yield from described(kind)
    yield from ("## Converters and plugins", "")
    yield from methods(Graph, "term", "wide", "constant", "op", "multi", "cast", "extent", "extents", "loop", "plugin")
    yield from methods(Term, "then", "to", "like", "where", "reshape")
    yield from methods(Plugin, "output_shapes", "launch", "check_shapes", "workspace_bytes", "migrate")
    yield from ("## Symptoms", "", *(f"- `{name}`: {text}" for name, text in errors.SYMPTOMS.items()), "")
    yield from ("## The fields of a result", "")
    for kind in reversed(result.Result.__bases__):
        yield from described(kind)
    for kind in (result.Coverage, result.Agreement, result.Example, result.Layer, result.EngineLayer):
        yield from (f"### `{kind.__name__}`", "", *described(kind))


print(re.sub(r"\n{3,}", "\n\n", "\n".join(page())).strip())
