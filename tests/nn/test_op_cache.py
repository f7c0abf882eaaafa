import os
import subprocess
import sys

import paddle
from helpers import python

from paddle_fused_vit.nn import glue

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
    assert not list(cache.glob("*.tmp"))
    assert cache.stat().st_mode & 0o777 == 0o700

    cache.chmod(0o500)
    assert python(USE, FUSED_VIT_CACHE=str(cache), CXX="no-compiler").stdout == "[-1.0, 1.0]\n"
    cache.chmod(0o777)
    assert "Other users can write to" in python(USE, check=False, **environment).stderr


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
    before = glue.library_path()
    monkeypatch.setattr(paddle.version, "commit", "another")
    assert glue.library_path() != before
