"""Explains a change in a model's latency or accuracy by its layers, if both runs were made with `--layers`."""

from collections.abc import Sequence

from conformance.checks.result import EngineLayer, Layer, Result
from conformance.oracle.accuracy import percent

_MOST_NAMED = 3
_NOTABLE = 0.25
"""A layer is named if it has changed by this share of the largest change."""


def explain(kind: str, is_worse: bool, before: Result, after: Result) -> list[str]:
    """Return a phrase for each layer that accounts for a change of this kind. The results are those of `layers`."""
    sign = 1 if is_worse else -1
    if kind == "latency" and before.engine_layers and after.engine_layers:
        return _of_time(before.engine_layers, after.engine_layers, sign)
    if kind == "accuracy" and all(any(layer.added for layer in each.engine_layers or ()) for each in (before, after)):
        return _of_error(before.engine_layers or (), after.engine_layers or (), sign)
    if kind == "accuracy" and before.layers and after.layers:
        return _of_error(before.layers, after.layers, sign)
    return []


def _of_time(before: Sequence[EngineLayer], after: Sequence[EngineLayer], sign: int) -> list[str]:
    """Layers that share an op, in either engine, are compared as a group. So another fusion is one change."""
    group_of: dict[str, frozenset[str]] = {}
    for layer in (*before, *after):
        joined = frozenset(layer.ops).union(*(group_of.get(op, ()) for op in layer.ops))
        group_of.update(dict.fromkeys(joined, joined))
    sides: dict[frozenset[str], tuple[list[EngineLayer], list[EngineLayer]]] = {}
    for side, layers in enumerate((before, after)):
        has_ops = any(layer.ops for layer in layers)  # those of a user's engine may have only their names
        for layer in layers:
            group = group_of[layer.ops[0]] if layer.ops else frozenset([] if has_ops else [layer.name])
            sides.setdefault(group, ([], []))[side].append(layer)
    phrases: dict[str, float] = {}
    for group, (old, new) in sides.items():
        was, now = (sum(layer.microseconds for layer in side) for side in (old, new))
        old_form, new_form = _form(old), _form(new)
        title = old_form if old_form == new_form else f"{old_form} is now {new_form}"
        phrases[f"{title if group else 'changes of layout'}: {was:.1f} → {now:.1f} µs"] = sign * (now - was)
    return _largest(phrases)


def _form(layers: Sequence[EngineLayer]) -> str:
    titles = (f"[{each.title} in {each.precision}]" if each.precision else f"[{each.title}]" for each in layers)
    return " ".join(dict.fromkeys(titles)) or "nothing"


def _of_error(before: Sequence[Layer | EngineLayer], after: Sequence[Layer | EngineLayer], sign: int) -> list[str]:
    old = {layer.title: layer.added or 0 for layer in before}
    pairs = ((layer.title, old.get(layer.title, 0), layer.added or 0) for layer in after)
    return _largest({f"{op} adds {percent(was)} → {percent(now)}": sign * (now - was) for op, was, now in pairs})


def _largest(sizes: dict[str, float]) -> list[str]:
    least = _NOTABLE * max(sizes.values())
    largest = sorted(sizes, key=lambda phrase: -sizes[phrase])[:_MOST_NAMED]
    return [phrase for phrase in largest if sizes[phrase] > 0 and sizes[phrase] >= least]
