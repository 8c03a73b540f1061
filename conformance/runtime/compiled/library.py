"""Opens a library of plugins, finds its creators, and gives them to TensorRT where it can run them."""

import ctypes
import re
from ctypes import POINTER, byref, c_int32, c_void_p
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from conformance.errors import FatalError, NotRun
from conformance.runtime.bindings import EDITION, LOG, trt
from conformance.runtime.compiled import native
from conformance.runtime.compiled.plugin import CompiledCreator
from conformance.runtime.plugin_interface import Compiled

_CREATOR_KINDS = (b"PLUGIN CREATOR_V1", b"PLUGIN CREATOR_V3ONE")


@dataclass
class OpaqueCreator(Compiled):
    """A creator that only TensorRT can call, because the host cannot be compiled here."""

    name: str
    plugin_version: str
    plugin_namespace: str
    declared_fields: list[str]
    library: Path
    why_opaque: str
    in_engine: bool = True

    def create(self, *arguments: Any) -> Any:
        raise NotRun(f"{self.name} cannot be hosted: {self.why_opaque}")


def open_library(path: Path) -> list[Any]:
    """Return the library's creators. Raise `FatalError` if it does not load, or has none."""
    if not path.is_file():
        raise FatalError(f"the plugin library {path} does not exist")
    try:
        native.host()
    except NotRun as lack:
        if not EDITION.takes_plugins:
            raise NotRun(f"{EDITION.name} {EDITION.version} takes no plugins, and to host them, {lack}") from None
        creators: list[Any] = _through_tensorrt(path, str(lack))
    else:
        creators = _through_host(path)
    if not creators:
        raise FatalError(
            f"no plugins were found in {path}: it exports no getCreators, and registers no creator when it is opened"
        )
    return creators


def give_to_tensorrt(path: Path, creators: list[Any]) -> None:
    """Register those creators with TensorRT whose plugins it can run. They replace any others of the same name."""
    usable = [creator for creator in creators if isinstance(creator, CompiledCreator) and _tensorrt_takes(creator)]
    registry = trt.get_plugin_registry()
    for creator in usable:
        if other := registry.get_creator(creator.name, creator.plugin_version, creator.plugin_namespace):
            registry.deregister_creator(other)
    if usable and len(usable) == len(creators) and _has_entry_points(_open(path)):
        _load_in_tensorrt(path)
    else:
        for creator in usable:
            registered = native.host().register_with(
                _own_registry(), creator.pointer, creator.plugin_namespace.encode()
            )
            LOG.require(bool(registered), f"register the creator of {creator.name}", needs_gpu=False)
    for creator in usable:
        creator.in_engine = True


def _through_host(path: Path) -> list[CompiledCreator]:
    host = native.host()
    before = host.registered_count()
    library = _open(path)
    if hasattr(library, "setLoggerFinder"):
        library.setLoggerFinder(c_void_p(host.logger_finder()))
    namespaces: dict[int, bytes | None] = dict.fromkeys(_exported_creators(library))
    if not namespaces and host.registered_count() == before and hasattr(library, "initLibNvInferPlugins"):
        library.initLibNvInferPlugins(c_void_p(host.getLogger()), b"")
    for index in range(before, host.registered_count()):
        namespaces.setdefault(host.registered(index), host.registered_namespace(index))
    known = [address for address in namespaces if host.creator_kind(c_void_p(address)) in _CREATOR_KINDS]
    return [CompiledCreator(address, path, namespaces[address]) for address in known]


def _through_tensorrt(path: Path, why: str) -> list[OpaqueCreator]:
    registry = trt.get_plugin_registry()

    def listed() -> dict[tuple[str, str, str], Any]:
        return {(each.name, each.plugin_version, each.plugin_namespace): each for each in registry.all_creators or ()}

    before = listed()
    ctypes.CDLL(_tensorrt_library(), ctypes.RTLD_GLOBAL)  # for a library that registers itself
    if _has_entry_points(_open(path)):
        _load_in_tensorrt(path)
    return [
        OpaqueCreator(*key, [field.name for field in creator.field_names], path, why, _is_supported(creator))
        for key, creator in listed().items()
        if key not in before
    ]


def _is_supported(creator: Any) -> bool:
    return not EDITION.is_rtx or isinstance(creator, trt.IPluginCreatorV3One)


def _open(path: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        cause = str(error).removeprefix(f"{path}: ")
    if needed := re.match(r"(libnvinfer\S*|libtensorrt_rtx\S*): cannot open", cause):
        cause = f"it was built for another TensorRT. It needs {needed[1]}, and this is {EDITION.name} {EDITION.version}"
    raise FatalError(f"the plugin library {path} does not load: {cause}")


def _exported_creators(library: ctypes.CDLL) -> list[int]:
    for name in ("getCreators", "getPluginCreators"):
        if function := getattr(library, name, None):
            function.restype = POINTER(c_void_p)
            count = c_int32()
            addresses = function(byref(count))
            return [address for address in addresses[: count.value] if address] if addresses else []
    return []


def _has_entry_points(library: ctypes.CDLL) -> bool:
    """Return whether TensorRT's own `loadLibrary` can take the library."""
    return hasattr(library, "setLoggerFinder") and hasattr(library, "getCreators")


def _load_in_tensorrt(path: Path) -> None:
    if not trt.get_plugin_registry().load_library(str(path)):
        raise FatalError(f"TensorRT does not load the plugin library {path}: {'; '.join(LOG.errors[-2:])}")


def _tensorrt_takes(creator: CompiledCreator) -> bool:
    """The registry and the logger changed in TensorRT 11, so the library's headers must be of the edition's kind."""
    major = native.host().header_version() // 10000
    if EDITION.is_rtx:
        return EDITION.takes_plugins and not creator.is_v2 and major != 10
    return str(major) == EDITION.version.partition(".")[0]


def _tensorrt_library() -> str:
    return "libtensorrt_rtx.so.1" if EDITION.is_rtx else f"libnvinfer.so.{EDITION.version.partition('.')[0]}"


def _own_registry() -> c_void_p:
    """Return the address of TensorRT's registry."""
    function = ctypes.CDLL(_tensorrt_library()).getPluginRegistry
    function.restype = c_void_p
    return c_void_p(function())
