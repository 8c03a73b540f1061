"""Reads the file in which Paddle's toolkits say how a model is deployed: its preprocessing, task and usual shapes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import yaml

from conformance.errors import BadInput
from conformance.precision import Shape

Step = tuple[str, dict[str, Any]]
"""The name of a step of preprocessing, and its settings."""

_PLACES = {
    "classes and text": ("PreProcess", "transform_ops"),
    "detection": ("Preprocess",),
    "segmentation": ("Deploy", "transforms"),
}
_UNLISTED_STEPS: dict[str, list[Step]] = {
    "UVDoc": [("DecodeImage", {"img_mode": "BGR"}), ("Normalize", {"mean": 0, "std": 1})]
}
_POSTPROCESSING = {
    "CTCLabelDecode": "text",
    "DBPostProcess": "segmentation",
    "Topk": "classification",
    "ClsPostProcess": "classification",
    "NormalizeFeatures": "embedding",
}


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

    @cached_property
    def toolkit(self) -> str | None:
        """Return the key in `_PLACES` of the toolkit whose form the list of steps has."""
        return next((name for name, place in _PLACES.items() if self._at(*place)), None)

    @property
    def model_name(self) -> str:
        return str(self._at("Global", "model_name") or "")

    @property
    def task(self) -> str | None:
        """Return the task that the file's postprocessing shows."""
        after = self._at("PostProcess")
        names = [after.get("name"), *after] if isinstance(after, dict) else []
        by_toolkit = self.toolkit if self.toolkit in ("detection", "segmentation") else None
        return next((task for name, task in _POSTPROCESSING.items() if name in names), by_toolkit)

    @property
    def labels(self) -> list[str]:
        """Return the names of the classes. Those of a text model are the blank, its characters and the space."""
        if isinstance(characters := self._at("PostProcess", "character_dict"), list):
            return ["", *map(str, characters), " "]
        names = self._at("label_list") or self._at("PostProcess", "Topk", "label_list")
        return list(map(str, names)) if isinstance(names, list) else []

    @property
    def threshold(self) -> float | None:
        """Return the score from which a pixel or a box counts."""
        given = self._at("PostProcess", "thresh") or self._at("draw_threshold")
        return float(given) if isinstance(given, int | float) else None

    @cached_property
    def steps(self) -> list[Step] | None:
        """Return the steps of preprocessing, or None if the file lists none."""
        if self.toolkit is None:
            return _UNLISTED_STEPS.get(self.model_name)
        listed = self._at(*_PLACES[self.toolkit])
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
