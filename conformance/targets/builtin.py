"""Our own converters, passes and plugins."""

from collections.abc import Sequence

from conformance import compiled
from conformance.cases import catalog
from conformance.cases.record import Op
from conformance.errors import FatalError, Unsupported
from conformance.precision import PRECISIONS, Precision
from conformance.program import keeping, listing, model
from conformance.program.flow import Flow
from conformance.runtime import edition
from conformance.system.folders import Folder
from conformance.targets.base import Offer, Source
from conformance.targets.via_onnx import OnnxTarget


class Builtin(OnnxTarget):
    name = "builtin"

    def routes(self, op: Op) -> Sequence[str | None]:
        own: Sequence[str | None] = op.routes or [None]
        if "plugin" in own or not self.mapping_of(op):
            return own
        return [*own, "plugin"] if op.routes or catalog.is_builtin(op) else ["plugin"]

    def patterns(self) -> Sequence[Op]:
        return [op for op in catalog.load(self.folders).ops.values() if op.pattern and "plugin" in self.routes(op)]

    def mapping_of(self, op: Op) -> compiled.PluginMapping | None:
        """Return how a plugin folder maps the record's op to a compiled plugin, if one does.

        Of several records of one op, a mapping is for the one whose name it gives, since it claims that one's axes.
        """
        is_named = op.saved_as in catalog.load(self.folders).ops
        return compiled.mapping_of(self.folders, op.name, None if is_named else op.saved_as)

    def accumulator(self, precision: Precision, route: str | None) -> Precision:
        """Require fp32 sums of a plugin."""
        return PRECISIONS["fp32"] if route == "plugin" else super().accumulator(precision, route)

    def convert(self, source: Source) -> bytes:
        from conformance.convert import fusing, mapped, registry, whole
        from conformance.convert.graph import PLUGIN_DOMAIN, Graph

        registry.load(self.folders)
        mapped.register(self.folders)
        program = model.read(source.program, source.weights)
        is_model = "model" in source.marks
        graph = Graph(source.precision, is_model, is_model and bool(self.for_export or self.plugin_libraries))
        graph.max_length, graph.multiplies_in_tf32 = self.max_length, edition.fp32_needs_variable()
        if is_model:
            flow = Flow(source.program)
            names = keeping.own_names(flow)
            ops = (flow.nodes[at] for at in listing.computing_ops(flow))
            graph.op_names = {value.name: names[op] for op in ops for value in model.results_of(op)}
        if source.samples:
            graph.evaluate = lambda part: [run[0] for run in self.evaluate(part.SerializeToString(), source.samples)[0]]
        matches = fusing.fuse(program, source.patterns) if source.patterns else {}
        graph.caveats += matches.values() if is_model else ()
        converted = whole.to_onnx(program, source.precision, source.route or "lowered", source.shapes, graph)
        has_plugin = any(node.domain == PLUGIN_DOMAIN for node in converted.graph.node)
        if graph.declined and not has_plugin:
            raise Unsupported("; ".join(graph.declined))
        if source.route == "plugin" and (matches or compiled.mappings(self.folders)) and not (is_model or has_plugin):
            lack = "Paddle saves this case without the op that is mapped to the plugin"
            raise Unsupported("; ".join(matches.values()) or lack)
        if source.route == "plugin" and not (is_model or has_plugin):
            for node in (node for node in program.nodes if registry.misspelt(node.kind)):
                raise Unsupported(f"{node.kind}: {registry.why_no_converter(node.kind, 'plugin')}")
        return converted.SerializeToString()

    def caveats(self, converted: bytes) -> list[str]:
        import onnx

        return onnx.load_from_string(converted).doc_string.splitlines()

    def offers(self, folders: Sequence[Folder]) -> list[Offer]:
        from conformance.convert import mapped, registry

        registry.load(self.folders)
        mapped.register(self.folders)
        offers = []
        for folder in folders:
            # An op with no plugin is lowered on the plugin route too.
            own = [
                Offer(op, None if route == "lowered" else route) for op, route in registry.registered_in(folder.path)
            ]
            if not own and (folder.has("plugin") or folder.has("compiled")):  # it serves another folder's converter
                own = [Offer(None, "plugin" if folder.has("plugin") else None)]
            offers += own
        return offers

    def require_records(self) -> None:
        """Raise if no case of the matrix, in any selection, would use a plugin folder's converters."""
        records = catalog.load(self.folders).ops.values()
        for folder in (folder for folder in self.folders if folder.is_users and not folder.has("op")):
            offers = self.offers([folder])
            uses = (({op.name, op.saved_as or ""}, route or "lowered") for op in records for route in self.routes(op))
            if offers and not any(offer.serves(*use) for use in uses for offer in offers):
                raise FatalError(
                    f"{folder.path} would not be used: no record of {offers[0].op} takes the "
                    f"{offers[0].route or 'lowered'} route. Write one in the folder's op.py"
                )

    def notes(self) -> list[str]:
        from conformance.convert import registry

        registry.load(self.folders)
        return registry.replacements()
