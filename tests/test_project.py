"""Imports point one way, and both READMEs have the same examples."""

import ast
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from samples import code_blocks

ROOT = Path(__file__).parents[1]
# A module may import from its own line and from those above it.
LAYERS = [
    "installed processing notice signals text",
    "files",
    "spec labels",
    "zoo reference resample description random_weights quantized overrides evaluation",
    "finding decoding images sources native dataset",
    "runtime",
    "nn onnx",
    "backends decode_pool",
    "predictor __init__",
    "bench",
    "cli __main__ bench/__main__",
]
RANK = {name: rank for rank, line in enumerate(LAYERS) for name in line.split()}
CXX_MAY_INCLUDE = {
    "core": {"core", "cpu", "cuda"},
    "cpu": {"core", "cpu"},
    "cuda": {"core", "cpu", "cuda"},
    "python": {"core"},
    "paddle": {"core", "paddle"},
}


def test_python_imports_point_one_way():
    package = ROOT / "paddle_fused_vit"
    for path in package.rglob("*.py"):
        parts = path.relative_to(package).with_suffix("").parts
        tree, rank = ast.parse(path.read_text()), RANK.get("/".join(parts), RANK[parts[0]])
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                for name in [node.module.partition(".")[0]] if node.module else [alias.name for alias in node.names]:
                    assert RANK.get(name, RANK["__init__"]) <= rank, f"{path} imports {name}"
        if parts[0] != "nn" and "/".join(parts) not in (
            "sources/paddleclas/probe",
            "sources/paddleclas/exported/graph",
        ):
            assert not re.search(r"^(import|from) paddle\b", path.read_text(), re.M), (
                f"{path} imports Paddle when it is loaded"
            )


def test_cxx_includes_point_one_way():
    for path in (ROOT / "csrc").glob("*/*"):
        text = path.read_text()
        assert set(re.findall(r'#include "(\w+)/', text)) <= CXX_MAY_INCLUDE[path.parent.name], path
        assert path.parent.name != "cuda" or path.name == "ptx.h" or not re.search(r"\basm\b", text), path


def test_a_clone_runs_the_installed_copy_and_says_when_they_differ(tmp_path):
    clone = shutil.copytree(
        ROOT / "paddle_fused_vit", tmp_path / "paddle_fused_vit", ignore=shutil.ignore_patterns("*.so")
    )
    command = [sys.executable, "-c", "import paddle_fused_vit as pfv; assert pfv.info()['isa']"]
    options = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(ROOT)}, "check": True, "capture_output": True}
    assert subprocess.run(command, **options).stderr == b""
    (clone / "zoo.py").write_text("edited = True")
    assert b"which differs" in subprocess.run(command, **options).stderr


@pytest.mark.parametrize("language", ["python", "sh"])
def test_the_chinese_readme_has_the_same_examples(language):
    english, chinese = (
        [re.sub(r" *#.*", "", block) for block in code_blocks(name, language)]
        for name in ("README.md", "README.zh-CN.md")
    )
    assert english and english == chinese
