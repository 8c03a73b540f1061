"""The library that `conformance build-plugins` compiles, against the Python plugin."""

import dataclasses
import hashlib
import importlib
import random
import subprocess
import sys
from pathlib import Path

import pytest
from cuda.pathfinder import find_nvidia_header_directory
from project import ROOT

from conformance.cli import main
from conformance.plugin import kernels
from conformance.runtime import edition
from conformance.runtime.compiled import toolchain
from conformance.runtime.plan import Payload
from conformance.system import paths
from conformance.system.folders import Folder
from conformance.system.workers import Worker
from conformance.targets.builtin import Builtin

pytestmark = pytest.mark.skipif(bool(toolchain.obstacle()), reason=f"not-run: {toolchain.obstacle()}")
DEVICES = [
    kernels.Device((7, 5), 40, 64 << 10),
    kernels.Device((8, 6), 84, 99 << 10),
    kernels.Device((9, 0), 132, 227 << 10),
    kernels.Device((12, 0), 170, 99 << 10),
]


@pytest.fixture(scope="module")
def library(tmp_path_factory, workers):
    """With no GPU, it holds only the few kernels for Turing."""
    path = tmp_path_factory.mktemp("dcnv2") / "libdcnv2.so"
    assert main(["build-plugins", "-o", str(path), *([] if workers.machine.gpu else ["--architecture=sm_75"])]) == 0
    return path


def problems(module):
    draw = random.Random(0)
    for _ in range(1500):
        groups, dgroups, kernel = (
            draw.choice([1, 1, 2]),
            draw.choice([1, 1, 2, 4]),
            draw.choice([(3, 3), (1, 1), (5, 3)]),
        )
        channels, filters = (draw.choice([8, 24, 64, 128, 256, 512]) for _ in "io")
        pairs = [(draw.randint(least, 2), draw.randint(least, 2)) for least in (1, 0, 1)]
        settings = module.Settings(*pairs, groups, dgroups, *(draw.random() < 0.5 for _ in range(4)))
        x = (draw.choice([1, 3, 8]), channels, draw.randint(10, 80), draw.randint(10, 80))
        yield module.Problem(
            settings, draw.choice(["float32", "float16", "bfloat16"]), x, (filters, *kernel, channels // groups)
        )
    for n, c, size in ((1, 512, 20), (8, 512, 20), (8, 256, 40), (8, 128, 80), (1, 64, 128)):  # those of tuned.json
        for dtype in ("float32", "float16", "bfloat16"):
            settings = module.Settings((1, 1), (1, 1), (1, 1), 1, 1, True, False, True, False)
            yield module.Problem(settings, dtype, (n, c, size, size), (c, 3, 3, c))


def test_it_launches_what_the_python_plugin_does(tmp_path, monkeypatch):
    """Each cubin is replaced by a name for its source and macros, so the test also shows that the right one is held."""
    builder = Folder(paths.PLUGINS / "dcnv2").load("library")
    launch, problem = (importlib.import_module(f"{builder.__package__}.{name}") for name in ("launch", "problem"))

    def name_of(file, defines):
        """The library's two copies of a fused kernel differ in `LAYER`, and share a name here."""
        return hashlib.sha256(repr((file, [each for each in defines if each[0] != "LAYER"])).encode()).hexdigest()[:12]

    files = {}
    for cubin in (cubin for architecture in builder.ARCHITECTURES for cubin in builder.cubins(architecture)):
        defines = [("DTYPE", launch.DTYPES[cubin.dtype]), *(cubin.tiling.defines if cubin.tiling else ())]
        files[cubin] = tmp_path / f"{name_of(cubin.file, defines)}.cubin"
        files[cubin].write_text(files[cubin].stem + "\0")
    (tmp_path / "tables.cpp").write_text(builder.tables_source(files))
    includes = [f"-I{ROOT / 'plugins/dcnv2/cpp'}", f"-I{find_nvidia_header_directory('cudart')}"]
    sources = [Path(__file__).with_name("compiled") / "launches.cpp", "tables.cpp"]
    subprocess.run([*toolchain.compiler(), "-std=c++17", *includes, *sources, "-ldl"], cwd=tmp_path, check=True)

    def record(kernel, grid, threads, stream, *arguments, shared_bytes=0, overlap=False):
        passed = b"".join(map(bytes, arguments[kernel.name == "fused" :])).hex()
        name = name_of(kernel.source.name, kernel.defines)
        expected[-1] += [kernel.name, name, *(*grid, 1, 1)[:3], threads, shared_bytes, int(overlap), passed]

    monkeypatch.setattr(kernels.Kernel, "launch", record)
    monkeypatch.setattr(launch, "_filter_tensor_map", lambda *arguments: None)
    lines, expected = [], []
    for index, each in enumerate(problems(problem)):
        for device in DEVICES:
            x = 18 if index % 50 == 49 else 16  # one that is not aligned
            strides, paddings, dilations, *others = dataclasses.astuple(each.settings)
            numbers = [*device.capability, device.multiprocessors, device.shared_bytes, launch.DTYPES[each.dtype]]
            numbers += [*each.x, *each.weight, *strides, *paddings, *dilations, *others, x]
            lines.append(" ".join(str(int(number)) for number in numbers))
            expected.append([problem.workspace_bytes(each, each)])
            with kernels.recording_launches(device):
                launch.launch(each, [x, 32, 48, 64, 80, 96], 1024, 0)
    printed = subprocess.run(tmp_path / "a.out", input="\n".join(lines), text=True, capture_output=True, check=True)
    assert printed.stdout.splitlines() == [" ".join(map(str, line)) for line in expected]
    assert {"general", "to_channels_last", "fused", "add_shares"} <= set(printed.stdout.split())


def test_it_reads_a_released_payload_and_saves_the_same_bytes(library):
    payload = Payload("DCNv2", "1", "", [("payload", "INT8", (ROOT / "fixtures/payloads/dcnv2-v1.bin").read_bytes())])
    worker = Worker(120, edition.worker_environment("0"))
    try:
        worker.call(Builtin(plugin_libraries=(library,)).check_payloads, [payload])
        cut = dataclasses.replace(payload, fields=[("payload", "INT8", payload.fields[0][2][:-1])])
        with pytest.raises(Exception, match="cut off"):
            worker.call(Builtin(plugin_libraries=(library,)).check_payloads, [cut])
    finally:
        worker.close()


def test_it_takes_the_place_of_the_python_plugin(library, project):
    cases = (
        "--case=dcnv2-invalid-*-plugin",
        "--case=dcnv2-fp16-wide_groups-plugin",
        "--case=dcnv2-bf16-ragged_tiles_nhwc-plugin",
    )
    outcome = project.pytest(f"--plugin-library={library}", *cases)
    assert outcome.status == 0 and f"DCNv2 version 1 comes from {library}" in outcome.output
    assert {each.outcome for each in outcome.run.results.values() if each.check in ("build", "contract")} == {"passed"}


SAVE_MODEL = """
import paddle
paddle.enable_static()
x = paddle.static.data("x", [1, 8, 6, 6])
padded = paddle.nn.functional.pad(x, [1, 1, 1, 1], "reflect")
y = paddle.vision.ops.DeformConv2D(8, 8, 3)(padded, paddle.nn.Conv2D(8, 18, 1)(x))
executor = paddle.static.Executor()
executor.run(paddle.static.default_startup_program())
paddle.static.save_inference_model("model/model", [x], [y], executor)
"""
BUILD_ALONE = """
import sys, tensorrt_rtx as trt
logger = trt.Logger()
builder = trt.Builder(logger)
assert trt.get_plugin_registry().load_library(sys.argv[1])
network = builder.create_network(1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED))
parser = trt.OnnxParser(network, logger)
assert parser.parse_from_file("out/model.onnx")
assert builder.build_serialized_network(network, builder.create_builder_config())
assert not [name for name in sys.modules if name.startswith("conformance.") and "rootdir" not in name]
print(sum(network.get_layer(i).type == trt.LayerType.PLUGIN_V3 for i in range(network.num_layers)), "plugin")
"""


def test_an_exported_model_needs_only_the_library(library, cli, workers, monkeypatch):
    if (workers.machine.edition, workers.machine.takes_plugins) != ("tensorrt-rtx", True):
        pytest.skip("not-run: this is not a TensorRT-RTX that takes plugins")
    subprocess.run([sys.executable, "-c", SAVE_MODEL], check=True)
    status, output = cli("check", "model", "--route=plugin", "--checks=build", "--export=out")
    assert status == 0 and "need the plugins DCNv2." in output  # and not the generic plugin, for the padding
    assert (ROOT / "fixtures/payloads/dcnv2-v1.bin").read_bytes()[:8] in Path("out/model.engine").read_bytes()
    for name, value in edition.worker_environment("0").items():
        monkeypatch.setenv(name, value)
    assert subprocess.check_output([sys.executable, "-c", BUILD_ALONE, library], text=True).endswith("1 plugin\n")
