"""Picks the dependencies for `CONFORMANCE_CUDA` (13 or 12), `CONFORMANCE_PADDLE` and `CONFORMANCE_OPENCV`.

An extra cannot do this. It can only add packages, and the alternatives overwrite each other's files.
"""

import os
from typing import Any

from hatchling.metadata.plugin.interface import MetadataHookInterface


class Dependencies(MetadataHookInterface):
    def update(self, metadata: dict[str, Any]) -> None:
        cuda = self._chosen("cuda", "13")
        tables = [self.config, cuda, self._chosen("paddle", "cpu"), self._chosen("opencv", "headless")]
        metadata["dependencies"] = [each for table in tables for each in table["dependencies"]]
        metadata["optional-dependencies"] = {**self.config["extras"], **cuda["extras"]}

    def _chosen(self, table: str, default: str) -> dict[str, Any]:
        variable = f"CONFORMANCE_{table.upper()}"
        if (choice := os.environ.get(variable) or default) not in self.config[table]:
            raise ValueError(f"{variable} is {choice!r}; choose from {', '.join(self.config[table])}")
        return self.config[table][choice]
