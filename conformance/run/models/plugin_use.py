"""Sees to it that the plugin folders and libraries which the user names for a model are used."""

import contextlib
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Protocol

from conformance.convert import fusing
from conformance.errors import BadInput, Finding
from conformance.precision import Array
from conformance.program import model
from conformance.program.model import parse
from conformance.reference.store import Store
from conformance.run.select.selection import Selection
from conformance.stages.workers import new_worker
from conformance.system.folders import Folder
from conformance.targets.base import Offer


class Saved(Protocol):
    @property
    def program(self) -> bytes: ...

    @property
    def weights(self) -> Mapping[str, Array]: ...


class PluginUse:
    def __init__(self, selection: Selection, store: Store) -> None:
        self._selection, self._settings, self._store = selection, selection.settings, store
        self._found: dict[bytes, tuple[set[str], dict[str, str]]] = {}

    def route(self, saved: Saved) -> str | None:
        """Return `plugin` if the user asks for that route, or has named a plugin for one of the model's ops."""
        # A custom op has no lowered form, so it takes its plugin even on the lowered route.
        is_lowered = self._settings.checking.route == "lowered"
        kinds = _kinds(saved.program, only_custom=True) if is_lowered else self._ops(saved)[0]
        offers = [offer for offers in self._offers.values() for offer in offers if offer.route == "plugin"]
        has_plugin = any(
            offer.op in kinds or (offer.op is None and not self._settings.checking.route) for offer in offers
        )
        return "plugin" if has_plugin or self._settings.checking.route == "plugin" else None

    def require_use(self, models: Sequence[Saved]) -> None:
        """Raise if a run of these models would pass without touching something that the user has named."""
        if not (models and self._offers):
            return
        uses = [(self._ops(saved)[0], self.route(saved) or "lowered") for saved in models]
        for named, offers in self._offers.items():
            if any(offer.serves(*use) for offer in offers for use in uses):
                continue
            if any(offer.serves(kinds, "plugin") for offer in offers for kinds, _ in uses):
                raise BadInput(f"{named} would not be used on the lowered route: leave out --route")
            ops = sorted({offer.op for offer in offers if offer.op})
            lack = (
                f"it is for {', '.join(ops)}, and no model has such an op"
                if ops
                else "no target here takes anything from it"
            )
            misses = [note for saved in models for name, note in self._ops(saved)[1].items() if name in ops]
            raise BadInput(f"{named} would not be used: {'. '.join(misses) or lack}")

    def _ops(self, saved: Saved) -> tuple[set[str], dict[str, str]]:
        """Return the model's kinds of op and the patterns that it has, and a note on each that has missed."""
        if saved.program not in self._found:
            kinds, notes = _kinds(saved.program), {}
            if records := [record for target in self._selection.targets for record in target.patterns()]:
                program = model.read(saved.program, saved.weights)
                notes = fusing.fuse(program, list(map(self._store.pattern, records)))
                kinds |= {node.kind for node in program.walk() if isinstance(node, fusing.Fused)}
            self._found[saved.program] = kinds, notes
        return self._found[saved.program]

    @cached_property
    def _offers(self) -> dict[Path, list[Offer]]:
        """Return what the targets would take from each folder or library."""
        selection, settings = self._selection, self._settings
        sources: dict[Path, list[Folder]] = {
            root: [folder for folder in selection.folders if _is_under(folder, root)]
            for root in settings.tested.plugins
        }
        # A library holds plugins for some folder's converters: a user's, or our own for DCNv2.
        with_plugins = [folder for folder in selection.folders if folder.is_users or folder.path.name == "dcnv2"]
        sources |= dict.fromkeys(settings.tested.plugin_libraries, with_plugins)
        with contextlib.closing(new_worker(settings.running.time_limit)) as worker:
            try:
                return {
                    named: [offer for target in selection.targets for offer in worker.call(target.offers, folders)]
                    for named, folders in sources.items()
                }
            except Finding as finding:
                raise BadInput(f"the plugin folders do not load: {finding.gist}") from None


def _is_under(folder: Folder, root: Path) -> bool:
    return folder.path == root.resolve() or folder.path in {child.resolve() for child in root.iterdir()}


def _kinds(program: bytes, only_custom: bool = False) -> set[str]:
    return {node.kind.rstrip("_") for node in parse(program).walk() if not (only_custom and node.is_standard)}
