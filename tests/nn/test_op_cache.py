import os
import subprocess
import sys

import paddle
import pytest
from helpers import python

from paddle_fused_vit.nn import op_cache

USE = """import paddle, paddle_fused_vit as pfv
print(pfv.ops.layer_norm(paddle.arange(2.0, dtype="float32"), paddle.ones([2]), epsilon=0).tolist())"""


def test_a_killed_build_then_eight_processes_at_once_then_no_compiler(tmp_path):
    cache, compiler, calls = tmp_path / "cache", tmp_path / "c++", tmp_path / "calls"
    # The first call leaves half a file and kills the process that waits for it.
    compiler.write_text(f"""#!/bin/sh
echo >> {calls}
[ $(wc -l < {calls}) -gt 1 ] && exec c++ "$@"
for argument; do case $argument in -o*) echo half > "${{argument#-o}}";; esac; done
kill -9 $PPID
""")
    compiler.chmod(0o755)
    environment = {"FUSED_VIT_CACHE": str(cache), "CXX": str(compiler)}
    assert python(USE, check=False, **environment).returncode == -9
    processes = [
        subprocess.Popen([sys.executable, "-c", USE], env=os.environ | environment, stdout=subprocess.PIPE)
        for _ in range(8)
    ]
    assert [process.communicate()[0] for process in processes] == [b"[-1.0, 1.0]\n"] * 8
    assert calls.read_text() == "\n\n"
    assert not list(cache.glob(".*"))

    cache.chmod(0o500)
    assert python(USE, FUSED_VIT_CACHE=str(cache), CXX="no-compiler").stdout == "[-1.0, 1.0]\n"
    (library,) = cache.glob("*.so")
    for path, mode in ((cache, 0o757), (cache, 0o775), (library, 0o775)):
        path.chmod(mode)
        assert f"Other users can write to {path}," in python(USE, check=False, **environment).stderr
        path.chmod(0o755)


@pytest.mark.parametrize("umask", [0o002, 0o077])
def test_others_can_read_the_cache_and_cannot_write_to_it(tmp_path, umask):
    python(f"import os; os.umask({umask})\n{USE}", FUSED_VIT_CACHE=str(tmp_path / "new/cache"))
    assert {path.stat().st_mode & 0o066 for path in (tmp_path / "new", *(tmp_path / "new").rglob("*"))} == {0o044}


def test_a_build_with_another_abi_names_the_cure_and_is_not_kept(tmp_path):
    doctor = "import sys; from paddle_fused_vit.cli import main; sys.exit(main(['doctor']))"
    result = python(doctor, check=False, FUSED_VIT_CACHE=str(tmp_path), CXX="c++ -D_GLIBCXX_USE_CXX11_ABI=0")
    assert result.returncode == 1 and "point CXX at a plain g++" in result.stdout
    assert not list(tmp_path.rglob("*.so"))
    (tmp_path / op_cache.library_path().name).write_text("nor is a cached one that does not load")
    (tmp_path / op_cache.library_path().name).chmod(0o644)
    assert python(USE, FUSED_VIT_CACHE=str(tmp_path)).stdout == "[-1.0, 1.0]\n"


def test_errors_name_the_cure(tmp_path):
    assert (
        "there is no no-compiler. Install g++"
        in python(USE, check=False, FUSED_VIT_CACHE=str(tmp_path), CXX="no-compiler").stderr
    )
    assert (
        "Point FUSED_VIT_CACHE at a folder that you can write to"
        in python(USE, check=False, XDG_CACHE_HOME="/proc/read-only", FUSED_VIT_CACHE="").stderr
    )


def test_another_paddle_gets_another_build(monkeypatch):
    before = op_cache.library_path()
    monkeypatch.setattr(paddle.version, "commit", "another")
    assert op_cache.library_path() != before


def test_models_on_the_cpu_run_though_the_build_for_a_gpu_fails(tmp_path):
    on_a_gpu_machine = """import paddle
from paddle_fused_vit.nn import op_cache
paddle.is_compiled_with_cuda, paddle.version.cuda = lambda: True, lambda: "13.0"
op_cache.native.core.cuda_version = lambda: 13000
op_cache.cuda_flags = lambda major: ["-include", "absent.h"]
"""
    result = python(on_a_gpu_machine + USE, FUSED_VIT_CACHE=str(tmp_path))
    assert result.stdout == "[-1.0, 1.0]\n"
    assert "run only on the CPU for now" in result.stderr and "absent.h" in result.stderr
