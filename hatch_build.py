"""Picks the dependencies for `CONFORMANCE_CUDA` (13 or 12) and `CONFORMANCE_PADDLE` (cpu or gpu).

An extra cannot do this. It can only add packages, and the alternatives overwrite each other's files.
"""

import os
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        cuda, paddle = self._chosen("cuda", "13"), self._chosen("paddle", "cpu")
        metadata["dependencies"] = [*self.config["dependencies"], *cuda["dependencies"], *paddle["dependencies"]]
        metadata["optional-dependencies"] = {**self.config["extras"], **cuda["extras"]}

    def _chosen(self, table: str, default: str) -> dict[str, Any]:
        variable = f"CONFORMANCE_{table.upper()}"
        if (choice := os.environ.get(variable) or default) not in self.config[table]:
            raise ValueError(f"{variable} is {choice!r}; choose from {', '.join(self.config[table])}")
        return self.config[table][choice]
