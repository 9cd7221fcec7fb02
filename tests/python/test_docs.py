"""The manual is true: its examples run, its links lead somewhere, and its names and quotations are the code's."""

import inspect
import re
from pathlib import Path

import pytest
import torch

import gemmsmith
import support.dropin  # noqa: F401 (lets an example import deep_gemm)
from gemmsmith._ffi import tools

ROOT = Path(__file__).parents[2]
DOCS = ROOT / "docs"
CHANGELOG = ROOT / "CHANGELOG.md"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted(DOCS.rglob("*.md"))]
INTERNALS = sorted((DOCS / "internals").glob("*.md"))
WALKTHROUGH = DOCS / "internals" / "kernel-walkthrough.md"
RECIPES = DOCS / "internals" / "recipes.md"
FOLDERS = ("bench", "docs", "examples", "include", "kernels", "python", "src", "tests", "tools")


def each_of(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


def blocks_of(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def code_spans_of(text):
    return re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL))


def anchors_of(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def index_of(page):
    """The names in the last column of the page's index."""
    section = page.read_text().split("\n## Index\n")[1].split("\n## ")[0]
    rows = re.findall(r"^\|.*\|(.*)\|$", section, re.MULTILINE)[2:]
    return {name for row in rows for name in code_spans_of(row)}


def on_one_line(text):
    return " ".join(text.split())


def located(path):
    """A release is tested in a tree without python/, so the package's files are looked for where it is installed."""
    if path.startswith("python/"):
        return Path(gemmsmith.__file__).parents[1] / path.removeprefix("python/")
    return ROOT / path


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.hopper] if page == RECIPES else [])
        for page in PAGES
        if blocks_of(page, "python")
    ],
)
def test_examples_run(device, page):
    try:
        exec("\n".join(blocks_of(page, "python")).replace('"cpu"', f'"{device}"'), {})
    finally:
        torch.set_default_device(None)


@each_of([*PAGES, CHANGELOG])
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors_of(target), f"{path}#{anchor}"


@each_of(PAGES)
def test_named_files_exist(page):
    paths = re.findall(rf"(?<![\w/.-])(?:{'|'.join(FOLDERS)})/[\w/.-]*[\w/]", page.read_text())
    assert not [path for path in paths if not located(path).exists()]


def test_architecture_names_the_modules_of_the_package():
    section = (DOCS / "internals" / "architecture.md").read_text().split("\n## The Python package\n")[1]
    paths = [span for span in code_spans_of(section) if span.endswith(("/", ".py")) and not span.startswith(FOLDERS)]
    package = located("python/gemmsmith")

    assert not [path for path in paths if not (package / path).exists()]
    assert {f"{module.parent.name}/" for module in package.glob("*/__init__.py")} <= set(paths)


def test_named_make_targets_exist():
    targets = set(re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE))
    named = {name for page in PAGES for name in re.findall(r"(?:^|`)make ([\w-]+)", page.read_text(), re.MULTILINE)}
    assert named - targets == set()


@each_of(PAGES)
def test_signatures_are_the_functions(page):
    for block in blocks_of(page, "text"):
        for name, shown in re.findall(r"^(\w+)(\((?:[^()]|\([^()]*\))*\))", block, re.MULTILINE):
            if name in gemmsmith.__all__:
                parameters = inspect.signature(getattr(gemmsmith, name)).parameters.values()
                bare = inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters])
                assert on_one_line(shown) == str(bare).replace("'", '"'), name


def test_index_lists_every_page():
    index = DOCS / "README.md"
    linked = {DOCS / path for path in re.findall(r"\]\((\w[\w/-]*\.md)", index.read_text())}
    assert linked == set(DOCS.rglob("*.md")) - {index}


def test_python_index_has_exactly_the_public_names():
    assert index_of(DOCS / "reference" / "python-api.md") == {
        *gemmsmith.__all__,
        *(f"nn.{name}" for name in gemmsmith.nn.__all__),
    }


def test_c_index_has_exactly_the_public_names():
    headers = "".join(header.read_text() for header in (ROOT / "include" / "gemmsmith").glob("*.h"))
    code = re.sub(r"/\*.*?\*/", "", headers, flags=re.DOTALL)
    constants = {name for name in re.findall(r"\bGEMMSMITH_\w+", code) if not name.endswith(("_H", "_API"))}

    assert index_of(DOCS / "reference" / "c-api.md") == set(re.findall(r"\bgemmsmith_\w+", code))
    assert constants <= set(code_spans_of((DOCS / "reference" / "c-api.md").read_text()))


def test_walkthrough_quotes_the_code():
    """A quotation's first line names a file or a generated kernel, and `...` stands for any text."""
    quotations = blocks_of(WALKTHROUGH, "cpp")
    assert quotations
    kernels = tools.kernel_sources("sm_90a", serving_only=True)
    for quotation in quotations:
        heading, code = quotation.split("\n", 1)
        origin = heading.split()[-1]
        if heading.startswith("// generated"):
            texts = [kernel.text for kernel in kernels if kernel.name == origin]
        else:
            texts = [located(origin).read_text()]
        pattern = ".*?".join(re.escape(on_one_line(part)) for part in code.split("..."))
        assert any(re.search(pattern, on_one_line(text)) for text in texts), f"{origin} no longer has:\n{code}"


@pytest.fixture(scope="module")
def words_of_the_code():
    files = [
        file
        for folder in ("kernels", "src", "python/gemmsmith")
        for ending in ("h", "cuh", "cpp", "py")
        for file in located(folder).rglob(f"*.{ending}")
    ]
    words = {word for file in files for word in re.findall(r"\w+", file.read_text())}
    return words | {kernel.name for kernel in tools.kernel_sources("sm_90a", serving_only=True)}


@each_of([page for page in INTERNALS if page.name != "releasing.md"])
def test_internals_name_only_what_the_code_has(page, words_of_the_code):
    names = {part for span in code_spans_of(page.read_text()) for part in span.removesuffix("()").split("::")}
    assert {name for name in names if name.isidentifier()} - words_of_the_code == set()
