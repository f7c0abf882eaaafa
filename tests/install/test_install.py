"""Installs into fresh environments, and uses the package from outside the checkout."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from samples import CAT, FIXTURES, SMALL_SIZES, TIMM_TINY, code_blocks, small

from paddle_fused_vit.model import families
from paddle_fused_vit.model.random_weights import random_weights

ROOT = Path(__file__).parents[2]
UV = [sys.executable, "-m", "uv", "--quiet"]
USE = """
import copy, sys, numpy as np, paddle, paddle_fused_vit as pfv
assert "site-packages" in pfv.__file__
pfv.register()
stored = np.load(sys.argv[1] + "/expected.npz")
x, model = paddle.to_tensor(stored["images"]), pfv.FusedVisionTransformer(32, 8, 3, 10, 48, 2, 3, precision="int8")
model.eval()
paddle.jit.save(model, "saved", [paddle.static.InputSpec([None, 3, 32, 32])])
traced = [paddle.jit.to_static(copy.deepcopy(model), full_graph=whole) for whole in (True, False)]
for twin in (paddle.jit.load("saved"), *traced):
    np.testing.assert_allclose(twin(x).numpy(), model(x).numpy(), atol=1e-5)
for twin in (model, *traced):
    before = twin(x).numpy()
    paddle.assign(np.ones([48, 192], "float32"), twin.blocks[0].mlp.fc1.weight)
    assert not np.allclose(twin(x).numpy(), before)
    np.testing.assert_allclose(twin(x).numpy(), model(x).numpy(), atol=1e-5)
"""


def find_python(version):
    ask = ["sh", "-c", f"python{version} -c 'import sys; print(sys.executable)'"]
    result = subprocess.run(ask, env=os.environ | {"PYENV_VERSION": version}, capture_output=True, text=True)
    if result.returncode:
        pytest.skip(f"python{version} is not on the PATH")
    return result.stdout.strip()


class Environment:
    def __init__(self, folder, version=None, **variables):
        interpreter = find_python(version) if version else sys.executable
        subprocess.run([*UV, "venv", "--seed", "--python", interpreter, folder / "venv"], check=True)
        self.folder, self.python = folder, folder / "venv/bin/python"
        self.variables = os.environ | {"PYTHONPATH": "", "FUSED_VIT_CACHE": str(folder / "cache")} | variables

    def install(self, *what):
        subprocess.run([*UV, "pip", "install", "--python", self.python, *what], env=self.variables, check=True)

    def run(self, *arguments, status=0):
        result = subprocess.run(
            [self.python, *arguments], cwd=self.folder, env=self.variables, capture_output=True, text=True
        )
        assert result.returncode == status, result.stdout + result.stderr
        return result.stdout + result.stderr

    def check_fused(self):
        self.run("-c", USE, FIXTURES / "format1")
        output = self.run(
            "-m", "paddle_fused_vit.bench", "--model", "DeiT_tiny_patch16_224", "--precision", "auto", "--rounds", "1"
        )
        assert "RANDOM weights" in output and "fused auto" in output
        return output


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """The files that git would keep, as a repository of their own."""
    folder = tmp_path_factory.mktemp("source")
    for name in subprocess.check_output(["git", "ls-files", "-coz", "--exclude-standard"], cwd=ROOT, text=True).split(
        "\0"
    )[:-1]:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, folder / name)
    subprocess.run(
        "git init -q && git add -A && git -c user.name=test -c user.email=test@localhost commit -qm all",
        shell=True,
        cwd=folder,
        check=True,
    )
    return folder


def built(source, kind, environment):
    """The wheel is built from the sdist, which shows that the sdist is whole."""
    subprocess.run(
        [
            *UV,
            "build",
            *["--sdist"] * (kind == "tar.gz"),
            "--python",
            environment.python,
            "--out-dir",
            environment.folder / "dist",
            source,
        ],
        check=True,
    )
    return next((environment.folder / "dist").glob(f"*.{kind}"))


def test_the_manylinux_wheel_predicts_without_a_compiler_or_paddle_and_fuses_with_them(source, tmp_path):
    clone = shutil.copytree(source, tmp_path / "clone")
    subprocess.run(["make", "wheel", f"PYTHON={sys.executable}"], cwd=clone, check=True)
    (wheel,) = clone.glob("dist/*manylinux*.whl")
    environment = Environment(tmp_path, CXX="", PATH=str(tmp_path / "venv/bin"))
    environment.install(wheel)
    assert " cat" in environment.run("-m", "paddle_fused_vit", "predict", TIMM_TINY, CAT)
    assert "Paddle:       not installed" in environment.run("-m", "paddle_fused_vit", "doctor")
    environment.variables["PATH"] = os.environ["PATH"]
    environment.install(f"{wheel}[cpu]")
    assert "PaddleClas: not installed" in environment.check_fused()


@pytest.mark.parametrize(
    "version", [None, *(pytest.param(f"3.{minor}", marks=pytest.mark.slow) for minor in range(10, 14))]
)
def test_the_readmes_first_screen_as_typed_in_a_clone(source, tmp_path, version):
    """PaddleClas's cache holds made-up weights in the place of the published ones."""
    clone, cache = shutil.copytree(source, tmp_path / "clone"), tmp_path / ".paddleclas/weights"
    cache.mkdir(parents=True)
    (cache / "ViT_base_patch16_224_pretrained.pdparams").write_bytes(
        pickle.dumps(random_weights(families.spec_of("ViT_base_patch16_224")))
    )
    shutil.copy(CAT, clone / "photo.jpg")
    environment = Environment(tmp_path, version)
    for name in (".cache", ".config", ".pip"):  # downloads, and where they come from
        (tmp_path / name).symlink_to(Path.home() / name)
    (install, predict, *_), (example,) = code_blocks("README.md", "sh"), code_blocks("README.md", "python")
    script = f'. {tmp_path}/venv/bin/activate\n{install}python -c "$0; print(list(logits.shape))"\n{predict}'
    variables = environment.variables | {"HOME": str(tmp_path), "PIP_QUIET": "1", "PIP_COMPILE": "0"}
    command = ["bash", "-ec", script, example.strip()]
    result = subprocess.run(command, cwd=clone, env=variables, capture_output=True, text=True)
    assert result.returncode == 0 and "Traceback" not in result.stderr, result.stderr
    assert "[1, 1000]" in result.stdout and " cat" in result.stdout


def test_the_core_built_by_clang(source, tmp_path):
    if not shutil.which("clang++"):
        pytest.skip("clang++ is not on the PATH")
    environment = Environment(tmp_path, CXX="clang++")
    environment.install(source, "pytest")
    shutil.copytree(source / "tests", tmp_path / "tests")
    shutil.copy(source / "pyproject.toml", tmp_path)
    environment.run("-m", "pytest", *(f"tests/core/test_{name}.py" for name in ("layers", "scaling", "encoder")))


def test_without_a_compiler_or_paddle(source, tmp_path):
    environment = Environment(tmp_path, CXX="", PATH=str(tmp_path / "venv/bin"))
    environment.install(source)
    (tmp_path / "model.pdparams").write_bytes(pickle.dumps(small().weights))
    command = ["-m", "paddle_fused_vit"]
    model = ["model", "--arch", json.dumps({"name": "DeiT_tiny_patch16_224", **SMALL_SIZES})]
    assert "numbers were NOT checked" in environment.run(*command, "export", *model, "-o", "a.onnx")
    assert "No optimised graph" in environment.run(*command, "inspect", "a.onnx")
    environment.install("onnxruntime")
    assert "Relative error" in environment.run(*command, "export", *model, "-o", "a.onnx", "--precision", "int8")
    assert "MatMulInteger" in environment.run(*command, "inspect", "a.onnx", "--profile")
    assert "cpu" in environment.run(*command, "compare", "a.onnx")
    assert "on cpu, int8 on ONNX Runtime" in environment.run(*command, "predict", "a.onnx", CAT)
    assert "installed without its kernels" in environment.run(*command, "predict", *model, CAT, status=1)
    assert "PROBLEM" not in environment.run(*command, "doctor")


ON_OPENVINO = """
import sys, numpy as np, paddle_fused_vit as pfv
from paddle_fused_vit.onnx import providers
for precision in ("fp32", "int8"):
    path = pfv.export_onnx(sys.argv[1], f"{precision}.onnx", precision=precision)
    ours, plain = pfv.Predictor(path, provider="openvino", threads=1), pfv.Predictor(path, provider="cpu")
    actual, expected = (predictor.embed([sys.argv[2]] * 3) for predictor in (ours, plain))
    assert np.linalg.norm(actual - expected) < (0.06 if precision == "int8" else 1e-4) * np.linalg.norm(expected)
    print(ours.runs_on, providers.prepare("openvino", path, 1)[0][1]["num_of_threads"])
"""


def test_the_real_openvino_provider(source, tmp_path):
    """Its wheel would overwrite the ONNX Runtime that the other tests use."""
    environment = Environment(tmp_path, CXX="", PATH=str(tmp_path / "venv/bin"))
    environment.install(source, "onnxruntime-openvino")
    assert "openvino, int8 on ONNX Runtime 1" in environment.run("-c", ON_OPENVINO, TIMM_TINY, CAT)
    command = ["-m", "paddle_fused_vit"]
    environment.run(*command, "export", TIMM_TINY, "-o", "own.onnx", "--target", "onnxruntime")
    assert "as target standard" in environment.run(
        *command, "predict", "own.onnx", CAT, "--provider", "openvino", status=1
    )


@pytest.mark.slow
@pytest.mark.parametrize(("version", "paddle", "kind"), [("3.10", "3.0.0", "whl"), ("3.13", "3.3.1", "tar.gz")])
def test_other_versions(source, tmp_path, version, paddle, kind):
    environment = Environment(tmp_path, version)
    environment.install(built(source, kind, environment), f"paddlepaddle=={paddle}", "setuptools")
    environment.check_fused()


@pytest.mark.slow
def test_from_git_beside_paddleclas_and_its_pins(source, tmp_path):
    environment = Environment(tmp_path, "3.11")
    environment.install("paddlepaddle==3.2.2", "paddleclas==2.6.0")
    before = set(environment.run("-m", "pip", "freeze").splitlines())
    environment.run("-m", "pip", "install", f"git+file://{source}")
    assert before <= set(environment.run("-m", "pip", "freeze").splitlines())
    assert "PaddleClas: " not in environment.check_fused()
