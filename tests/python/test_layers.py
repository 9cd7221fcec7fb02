"""Python's imports, and the includes of the C++ and the kernels, run one way. Files are parsed, and nothing is run."""

import ast
import graphlib
import re
from pathlib import Path
from posixpath import dirname, normpath

import pytest

ROOT = Path(__file__).parents[2]

# What each part may use besides itself. A file belongs to the longest name that it starts with.
FOUNDATIONS = ["src/launch", "src/jit", "src/cuda", "src/core", "kernels/common"]
SHARED_BY_BACKENDS = ["src/backends/backend.h", "src/backends/generic", "kernels/generic", *FOUNDATIONS]
BACKENDS = [
    "src/backends/sm90",
    "src/backends/sm100",
    "src/backends/portable",
    "src/backends/cpu",
    "src/backends/cublaslt",
]
BELOW_OPS = ["src/dispatch", "kernels/generic", *FOUNDATIONS]
MAY_INCLUDE = {
    "include": [],
    "src/api": ["include", "src/ops", *BELOW_OPS],
    "src/api/python/fitting.cpp": ["src/api", "src/backends/sm90", *BELOW_OPS],  # the cost model's tool
    "src/ops": BELOW_OPS,
    "src/dispatch": [*BACKENDS, *SHARED_BY_BACKENDS],
    "src/backends/sm90": ["kernels/sm90", *SHARED_BY_BACKENDS],
    "src/backends/sm100": ["kernels/sm100", *SHARED_BY_BACKENDS],
    "src/backends/portable": ["kernels/portable", *SHARED_BY_BACKENDS],
    "src/backends/cpu": SHARED_BY_BACKENDS,
    "src/backends/cublaslt": SHARED_BY_BACKENDS,
    "src/backends/generic": ["kernels/generic", *FOUNDATIONS],
    "src/backends/backend.h": FOUNDATIONS,
    **{layer: FOUNDATIONS[place + 1 :] for place, layer in enumerate(FOUNDATIONS)},
    "kernels/sm90": ["kernels/generic", "kernels/ptx", "kernels/common"],
    "kernels/sm100": ["kernels/generic", "kernels/ptx", "kernels/common"],
    "kernels/portable": ["kernels/generic", "kernels/ptx", "kernels/common"],
    "kernels/generic": ["kernels/ptx", "kernels/common"],
    "kernels/ptx": ["kernels/common"],
}

# From the top down. A part may import the lines below its own. "gemmsmith" alone is the package's `__init__`.
PYTHON_LAYERS = [
    ["gemmsmith/__main__"],
    ["gemmsmith/cli", "bench"],
    ["gemmsmith/_harness", "gemmsmith/plugins", "deep_gemm", "sitecustomize"],
    ["gemmsmith"],
    ["gemmsmith/nn", "gemmsmith/operators", "gemmsmith/testing", "gemmsmith/utils"],
    ["gemmsmith/_distributed"],
    ["gemmsmith/_ops"],
    ["gemmsmith/_torch"],
    ["gemmsmith/_ffi"],
]
MAY_IMPORT = {
    part: [lower for below in PYTHON_LAYERS[place + 1 :] for lower in below]
    for place, layer in enumerate(PYTHON_LAYERS)
    for part in layer
}


def includes(root):
    """For each C++ or CUDA file, the project's files that it includes."""
    paths = [path for folder in ("include", "src", "kernels") for path in (root / folder).rglob("*")]
    files = {path.relative_to(root).as_posix(): path for path in paths if path.suffix in (".h", ".cpp", ".cuh", ".cu")}
    graph = {}
    for name, path in files.items():
        headers = re.findall(r'^\s*#\s*include\s*["<]([^">]+)', path.read_text(), re.MULTILINE)
        folders = (dirname(name), ".", "src", "include")
        graph[name] = {normpath(f"{folder}/{header}") for header in headers for folder in folders} & files.keys()
    return graph


def imports(root):
    """For each module, as "package/module", the project's modules that it imports anywhere, even in a function."""
    files = {}
    for folder, pattern in (("python", "**/*.py"), ("", "bench/*.py")):
        for path in (root / folder).glob(pattern):
            name = path.relative_to(root / folder).with_suffix("").as_posix()
            files[name.removeprefix("gemmsmith/dropin/").removesuffix("/__init__")] = path
    graph = {}
    for name, path in files.items():
        graph[name] = set()
        for choices in imported_names(path):
            paths = [prefix + choice.replace(".", "/") for choice in choices for prefix in ("", "bench/")]
            if module := next((candidate for candidate in paths if candidate in files), None):
                graph[name].add(module)
    return graph


def imported_names(path):
    """For each import, the modules that it may mean. The first of them that exists is the one."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from ([alias.name] for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import, which this test does not follow"
            yield from ([f"{node.module}.{alias.name}", node.module] for alias in node.names)
        elif isinstance(node, ast.Call) and any(map(is_import_module, (node.func, *node.args))):
            yield from ([argument.value] for argument in node.args if isinstance(getattr(argument, "value", 0), str))


def is_import_module(node):
    return getattr(node, "attr", None) == "import_module"


def violations(graph, allowed):
    def part_of(name):
        parts = [part for part in allowed if f"{name}/".startswith(f"{part}/")]
        assert parts, f"{name} is in no layer. Add its folder to the table."
        return max(parts, key=len)

    return sorted(
        f"{user} -> {used}"
        for user, uses in graph.items()
        for used in uses
        if part_of(used) not in (part_of(user), *allowed[part_of(user)])
    )


def circle_in(graph):
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return set(error.args[1])
    return set()


def write_tree(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root


@pytest.mark.parametrize(("read", "allowed"), [(includes, MAY_INCLUDE), (imports, MAY_IMPORT)], ids=["C++", "Python"])
def test_dependencies_run_one_way(read, allowed):
    graph = read(ROOT)
    assert all(any(name.startswith(part) for name in graph) for part in allowed), "a layer has no files"
    assert sum(map(len, graph.values())) > len(graph)
    assert violations(graph, allowed) == []
    assert circle_in(graph) == set()


@pytest.mark.parametrize(
    ("user", "header", "used"),
    [
        ("src/launch/plan.h", "dispatch/run.h", "src/dispatch/run.h"),
        ("src/ops/gemm/dense.cpp", "backends/sm90/plan.h", "src/backends/sm90/plan.h"),
        ("src/backends/portable/plan.cpp", "../sm90/plan.h", "src/backends/sm90/plan.h"),
        ("src/dispatch/run.cpp", "kernels/sm90/gemm/config.h", "kernels/sm90/gemm/config.h"),
        ("kernels/generic/repack.cuh", "kernels/portable/gemm.cuh", "kernels/portable/gemm.cuh"),
    ],
)
def test_an_include_against_the_layers_is_found(tmp_path, user, header, used):
    files = {user: f'#include "{header}"\n#include "kernels/common/dtype.h"', used: "", "kernels/common/dtype.h": ""}
    assert violations(includes(write_tree(tmp_path, files)), MAY_INCLUDE) == [f"{user} -> {used}"]


@pytest.mark.parametrize(
    "statement",
    [
        "import gemmsmith._ops.linear",
        "from gemmsmith._ops import linear",
        "from gemmsmith._ops.linear import linear",
        "importlib.import_module('gemmsmith._ops.linear')",
    ],
)
def test_an_import_inside_a_function_is_found(tmp_path, statement):
    files = {
        "python/gemmsmith/_torch/eager.py": f"def call():\n    {statement}\n",
        "python/gemmsmith/_ops/linear.py": "from gemmsmith._torch import eager\n",
    }
    graph = imports(write_tree(tmp_path, files))
    assert violations(graph, MAY_IMPORT) == ["gemmsmith/_torch/eager -> gemmsmith/_ops/linear"]
    assert circle_in(graph) == {"gemmsmith/_torch/eager", "gemmsmith/_ops/linear"}
