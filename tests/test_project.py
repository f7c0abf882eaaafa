"""Imports point one way, and both READMEs have the same examples."""

import ast
import os
import re
import shutil
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
from samples import code_blocks

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "paddle_fused_vit"
# A folder may import from those on earlier lines, and from itself.
LAYERS = [
    "choices notice signals text",
    "files installed",
    "model",
    "native",
    "sources",
    "runtime",
    "nn onnx",
    "predict",
    "__init__",
    "bench",
    "cli",
    "__main__ bench/__main__",
]
RANK = {name: rank for rank, line in enumerate(LAYERS) for name in line.split()}
LOAD_PADDLE = ("nn/", "sources/paddleclas/probe", "sources/paddleclas/exported/graph")
CXX_MAY_INCLUDE = {
    "base": set(),
    "quant": {"base"},
    "model": {"base", "quant"},
    "cpu": {"base", "quant", "model"},
    "cuda": {"base", "quant", "model"},
    "api": {"base", "quant", "model", "cpu", "cuda"},
}


def imported_modules(path):
    """The package's own files that this one imports, also inside functions."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = path.parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for name in (alias.name for alias in node.names):
                places = (base / f"{name}.py", base / name / "__init__.py", base / f"{name}.pyi", base / "__init__.py")
                yield next((place for place in places if place.exists()), base.with_suffix(".py"))


def test_python_imports_point_one_way():
    def folder(path):
        name = path.relative_to(PACKAGE).with_suffix("").as_posix()
        return name if name in RANK else name.partition("/")[0]

    imports = {path: set(imported_modules(path)) for path in PACKAGE.rglob("*.py")}
    for path, others in imports.items():
        for other in others:
            assert folder(other) == folder(path) or RANK[folder(other)] < RANK[folder(path)], f"{path} imports {other}"
        if not path.relative_to(PACKAGE).as_posix().startswith(LOAD_PADDLE):
            assert not re.search(r"^(import|from) paddle\b", path.read_text(), re.M), f"{path} loads Paddle"
    TopologicalSorter(imports).prepare()  # raises on a cycle


def test_cxx_includes_point_one_way():
    sources = {path.relative_to(ROOT / "csrc").as_posix(): path.read_text() for path in (ROOT / "csrc").rglob("*.*")}
    includes = {name: re.findall(r'#include "(?!paddle/)(.*)"', text) for name, text in sources.items()}
    for name, others in includes.items():
        folder = name.partition("/")[0]
        assert {other.partition("/")[0] for other in others} <= CXX_MAY_INCLUDE[folder] | {folder}, name
        if folder == "cuda" and not name.startswith(("cuda/kernels/ptx.h", "cuda/hopper/")):  # the rest is emulated
            assert not re.search(r"\basm\b", sources[name]), name
        assert name.startswith("api/paddle/") or '#include "paddle/' not in sources[name], name
    TopologicalSorter(includes).prepare()


def test_a_clone_runs_the_installed_copy_and_says_when_they_differ(tmp_path):
    clone = shutil.copytree(
        ROOT / "paddle_fused_vit", tmp_path / "paddle_fused_vit", ignore=shutil.ignore_patterns("*.so")
    )
    command = [sys.executable, "-c", "import paddle_fused_vit as pfv; assert pfv.info()['isa']"]
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "check": True, "capture_output": True}
    assert subprocess.run(command, **options).stderr == b""
    (clone / "text.py").write_text("edited = True")
    assert b"which differs" in subprocess.run(command, **options).stderr


@pytest.mark.parametrize("language", ["python", "sh"])
def test_the_chinese_readme_has_the_same_examples(language):
    english, chinese = (
        [re.sub(r" *#.*", "", block) for block in code_blocks(name, language)]
        for name in ("README.md", "README.zh-CN.md")
    )
    assert english and english == chinese
