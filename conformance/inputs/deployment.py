"""Reads the file in which Paddle's toolkits say how a model is deployed: its preprocessing, and its usual shapes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import yaml

from conformance.errors import BadInput
from conformance.precision import Shape

Step = tuple[str, dict[str, Any]]
"""The name of a step of preprocessing, and its settings."""


@dataclass(frozen=True)
class Deployment:
    name: str = ""
    """The file's name. It is empty if the model has none."""
    content: bytes = b""

    @cached_property
    def _document(self) -> Any:
        try:
            return yaml.safe_load(self.content) or {}
        except (yaml.YAMLError, RecursionError) as error:
            raise BadInput(f"{self.name} is not valid YAML: {' '.join(str(error).split())}") from None

    @property
    def steps(self) -> list[Step] | None:
        """Return the steps of preprocessing, or None if the file lists none."""
        places = [("PreProcess", "transform_ops"), ("Preprocess",), ("Deploy", "transforms")]
        listed = next(filter(None, (self._at(*place) for place in places)), None)
        if listed is None:
            return None
        if not (isinstance(listed, list) and all(isinstance(step, dict) and step for step in listed)):
            raise BadInput(f"{self.name}: the preprocessing must be a list of steps, each with its settings")
        return [(step["type"], step) if "type" in step else _only_item(step) for step in listed]

    @property
    def shapes(self) -> dict[str, list[Shape]]:
        """Return the smallest, optimal and largest shape of each input for which the file has them."""
        try:
            listed = self._at("Hpi", "backend_configs", "paddle_infer", "trt_dynamic_shapes") or {}
            return {name: [tuple(map(int, shape)) for shape in shapes] for name, shapes in listed.items()}
        except (BadInput, AttributeError, TypeError, ValueError):  # they are only defaults, so a model can do without
            return {}

    def _at(self, *keys: str) -> Any:
        found = self._document
        for key in keys:
            found = found.get(key) if isinstance(found, Mapping) else None
        return found


def _only_item(step: dict[str, Any]) -> Step:
    name, settings = next(iter(step.items()))
    return name, settings or {}
