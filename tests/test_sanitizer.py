import shutil
import subprocess
import sys

import pytest

from conformance.cli import main
from conformance.runtime.compiled import toolchain

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="not-run: compute-sanitizer is not on PATH"),
]


def sanitize(root, tool, *arguments):
    command = [
        "compute-sanitizer",
        f"--tool={tool}",
        "--error-exitcode=9",
        sys.executable,
        "-m",
        "tests.boundary_launches",
    ]
    done = subprocess.run([*command, *arguments], cwd=root, capture_output=True, text=True)
    print(done.stdout[:4000], done.stdout[-300:], done.stderr[-1000:])
    return done


@pytest.mark.parametrize(("tool", "clean"), [("memcheck", "SUMMARY: 0 errors"), ("racecheck", "SUMMARY: 0 hazards")])
def test_the_kernels_are_clean(pytestconfig, tool, clean):
    done = sanitize(pytestconfig.rootpath, tool)
    assert done.returncode == 0 and " launches" in done.stdout and clean in done.stdout


@pytest.mark.skipif(bool(toolchain.obstacle()), reason=f"not-run: {toolchain.obstacle()}")
def test_the_library_is_clean(pytestconfig, tmp_path):
    assert main(["build-plugins", "-o", str(tmp_path / "libdcnv2.so")]) == 0
    done = sanitize(pytestconfig.rootpath, "memcheck", tmp_path / "libdcnv2.so")
    assert done.returncode == 0 and " launches" in done.stdout and "SUMMARY: 0 errors" in done.stdout


def test_a_read_past_the_end_is_seen(pytestconfig):
    assert "Invalid __global__ read" in sanitize(pytestconfig.rootpath, "memcheck", "short").stdout
