"""What importing the package does, and what it is made of."""

import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gemmsmith

PACKAGE = Path(gemmsmith.__file__).parent
ROOT = Path(__file__).parents[2]


@pytest.mark.process
def test_import_loads_nothing_heavy_and_writes_nothing(tmp_path):
    script = "import json, sys, gemmsmith; print(json.dumps([list(sys.modules), open('/proc/self/maps').read()]))"
    environment = os.environ | {"HOME": str(tmp_path), "GEMMSMITH_CACHE_DIR": str(tmp_path / "cache")}
    output = subprocess.run([sys.executable, "-c", script], env=environment, check=True, capture_output=True).stdout
    modules, libraries = json.loads(output)

    assert not {"torch", "tvm_ffi", "numpy", "rich", "typer"} & set(modules)
    assert not re.search("libcuda|libnvrtc", libraries)
    assert not list(tmp_path.iterdir())


@pytest.mark.process
def test_the_operators_can_be_imported_first():
    script = "import gemmsmith.operators, torch; torch.ops.gemmsmith.linear, torch.ops.gemmsmith.linear_keeping_input"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.skipif(shutil.which("readelf") is None, reason="needs binutils")
def test_module_links_to_neither_python_pytorch_nor_cuda():
    (library,) = PACKAGE.glob("*.so")
    dynamic = subprocess.run(["readelf", "-d", library], check=True, capture_output=True, text=True).stdout
    needed = re.findall(r"\(NEEDED\).*\[(.*)\]", dynamic)

    assert "libtvm_ffi.so" in needed
    assert not [name for name in needed if re.search("python|torch|c10|cuda|nvrtc|cublas", name)]
    assert not re.search(r"\((RPATH|RUNPATH)\)", dynamic)


def test_version_is_the_same_everywhere():
    assert f'\nversion = "{gemmsmith.__version__}"\n' in (ROOT / "pyproject.toml").read_text()
    assert f"gemmsmith VERSION {gemmsmith.__version__} " in (ROOT / "CMakeLists.txt").read_text()


def test_public_functions_are_typed_and_documented():
    assert (PACKAGE / "py.typed").exists()
    manual = "".join(page.read_text() for page in (ROOT / "docs").rglob("*.md"))
    for module in (gemmsmith, gemmsmith.testing, gemmsmith.utils, gemmsmith.utils.dist):
        for name in module.__all__:
            member = getattr(module, name)
            assert member.__doc__, name
            assert name in manual
            if inspect.isfunction(member):
                assert {*inspect.signature(member).parameters, "return"} == member.__annotations__.keys()
