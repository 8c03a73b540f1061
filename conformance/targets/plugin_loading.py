"""Makes a target's plugins known to the host and to TensorRT. These functions run in a worker."""

from conformance import compiled
from conformance.errors import FatalError
from conformance.targets.base import Target


def register(target: Target) -> None:
    from conformance.runtime import host

    for path in target.plugin_libraries:
        host.register_library(path)
    for folder in target.folders:
        host.register(folder)


def check_libraries(target: Target, is_used_by_name: bool) -> list[str]:
    """Load the libraries, and raise `FatalError` unless each mapping finds its plugin. Return notes for the summary.

    With `is_used_by_name`, a user's converter or exported file may name the plugins, so no mapping need do that.
    """
    from conformance.runtime import host

    register(target)
    mappings = {(each.plugin, each.version, each.namespace): each for each in compiled.mappings(target.folders)}
    for key, mapping in mappings.items():
        if key not in host.CREATORS and host.trt.get_plugin_registry().get_creator(*key) is None:
            found = f"The libraries have: {host.listed_creators()}" if target.plugin_libraries else None
            raise FatalError(
                f"{mapping.where}: there is no plugin {host.describe_key(key)}. "
                + (found or "Name its library with --plugin-library, or in PLUGIN_LIBRARIES")
            )
    in_python = {
        (creator.name, creator.plugin_version, creator.plugin_namespace)
        for folder in target.folders
        for creator in getattr(folder.load("plugin"), "CREATORS", ())
    }
    notes = []
    for path in target.plugin_libraries:
        keys = [(each.name, each.plugin_version, each.plugin_namespace) for each in host.register_library(path)]
        replaced = [key for key in keys if key in in_python]
        notes += [f"{host.describe_key(key)} comes from {path}, and not from Python" for key in replaced]
        if not (replaced or is_used_by_name or mappings.keys() & set(keys)):
            raise FatalError(
                f"no op is mapped to a plugin of {path}, which has: {', '.join(map(host.describe_key, keys))}. "
                "Say how in a plugin folder's compiled.py, and pass the folder with --plugins"
            )
    return notes
