"""No output costs the user an older file or an input, and no input can end the process."""

import errno
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import python
from safetensors.numpy import save_file
from samples import CAT, small
from test_cli import ARCH, command  # noqa: F401

import paddle_fused_vit as pfv
from paddle_fused_vit import files

# ruff: noqa: F811
OUTPUTS = {
    "old.npz": ["embed", "model", "pictures", "-o"],
    "old.jsonl": ["embed", "model", "pictures", "-o"],
    "old.csv": ["embed", "model", "pictures", "-o"],
    "old.onnx": ["export", "model", "-o"],
    "old.json": ["eval", "model", "list.txt", "--json"],
}
OLD = '{"pictures": "from an earlier run"}'


def in_a_process(setup, *arguments):
    code = f"import os, resource, signal, sys, numpy, onnx, paddle_fused_vit as pfv, paddle_fused_vit.cli\n{setup}\n"
    code += "signal.signal(signal.SIGINT, signal.default_int_handler)\nsys.exit(pfv.cli.main())"
    return python(code, *arguments, "--arch", ARCH, check=False)


def at_call(function, count, *numbers):
    """Code that has the process signal itself just before that call of the function."""
    return f"""
def wrap(function, calls=[]):
    def wrapped(*arguments, **options):
        calls.append(1)
        for number in {[int(number) for number in numbers]} if len(calls) == {count} else ():
            signal.raise_signal(number)
        return function(*arguments, **options)
    return wrapped
{function} = wrap({function}, [])
"""


@pytest.mark.parametrize("name", OUTPUTS)
def test_a_full_disk_leaves_the_older_file(command, name):
    Path("list.txt").write_text("pictures/咖啡.png 1\n", "utf-8")
    Path(name).write_text(OLD)
    before = sorted(os.listdir())
    full = "signal.signal(signal.SIGXFSZ, signal.SIG_IGN); resource.setrlimit(resource.RLIMIT_FSIZE, (SIZE, SIZE))"
    result = in_a_process(
        full.replace("SIZE, SIZE", "100, 100" if name == "old.json" else "900, 900"), *OUTPUTS[name], name
    )
    assert result.returncode == 1 and os.strerror(errno.EFBIG) in result.stderr
    assert (Path(name).read_text(), sorted(os.listdir())) == (OLD, before)


def rows(name):
    return len(np.load(name)["vectors"] if name.endswith("npz") else Path(name).read_text().splitlines())


@pytest.mark.parametrize("name", ["old.npz", "old.jsonl"])
@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGTERM, -signal.SIGTERM)])
def test_a_stopped_run_keeps_what_is_done_though_it_is_stopped_twice(command, name, number, status):
    Path(name).write_text(OLD)
    before = sorted(os.listdir())
    setup = at_call("pfv.Predictor._vectors", 3, number) + at_call("os.fsync", 1, signal.SIGINT)
    assert in_a_process(setup, *OUTPUTS[name], name, "--batch-size", 1).returncode == status
    partial = name.replace(".", ".partial.")
    assert (Path(name).read_text(), rows(partial), sorted(os.listdir())) == (OLD, 2, sorted([*before, partial]))


def test_ctrl_c_while_the_archive_is_written_loses_nothing(command):
    assert in_a_process(at_call("numpy.savez", 1, signal.SIGINT), *OUTPUTS["old.npz"], "new.npz").returncode == 130
    assert rows("new.npz") == 3


@pytest.mark.parametrize("name", ["old.npz", "old.jsonl"])
def test_a_run_that_fails_keeps_what_is_done_and_any_older_file(command, monkeypatch, name):
    def failing(self, images, normalize):
        if len(images) == 1:
            raise MemoryError
        return np.ones((2, 4), np.float32)

    monkeypatch.setattr(pfv.Predictor, "_vectors", failing)
    command(*OUTPUTS[name], name, "--batch-size", 2, status=1)
    assert rows(name) == 2
    Path(name).write_text(OLD)
    command(*OUTPUTS[name], name, "--batch-size", 2, status=1)
    assert (Path(name).read_text(), rows(name.replace(".", ".partial."))) == (OLD, 2)


def test_sigterm_in_an_export_from_python_leaves_no_folder(command):
    before = sorted(os.listdir())
    code = "import json, signal, sys, onnx, paddle_fused_vit as pfv" + at_call("onnx.save", 1, signal.SIGTERM)
    code += "pfv.export_onnx('model', 'a.onnx', json.loads(sys.argv[1]))"
    assert python(code, ARCH, check=False).returncode == -signal.SIGTERM
    assert sorted(os.listdir()) == before


@pytest.mark.parametrize(
    "arguments",
    [
        ["bench", "--weights", "model.pdparams", "--json", "model.pdparams"],
        ["bench", "--weights", "model", "--json", "link.json"],
        ["eval", "model", "list.txt", "--json", "list.txt"],
        ["embed", "model", "pictures", "-o", "link.npz"],
        ["embed", "copy.npz", "pictures", "--arch", ARCH, "-o", "copy.npz"],
        ["embed", "model", "picture.csv", "-o", "picture.csv"],
        ["export", "model", "-o", "link.onnx"],
    ],
)
def test_no_output_replaces_an_input(command, arguments):
    for suffix in ("json", "npz", "onnx"):
        Path(f"link.{suffix}").symlink_to("model.pdparams")
    Path("copy.npz").write_bytes(Path("model.pdparams").read_bytes())
    Path("picture.csv").write_bytes(Path(CAT).read_bytes())
    Path("list.txt").touch()
    before = Path(arguments[-1]).read_bytes()
    assert command(*arguments, status=1).err.startswith("error: ")
    assert Path(arguments[-1]).read_bytes() == before


def test_a_replaced_file_keeps_its_mode_and_its_links_and_a_pipe_stays_one(tmp_path):
    (path := tmp_path / "a").touch(0o640)
    (tmp_path / "link").symlink_to(path)
    files.write_text(tmp_path / "link", "new")
    assert (path.read_text(), path.stat().st_mode & 0o777) == ("new", 0o640)
    code = "import pathlib, paddle_fused_vit.files as f; f.write_text(pathlib.Path('/dev/stdout'), 'piped')"
    assert python(code).stdout == "piped"


def test_an_empty_path_is_not_the_current_folder(command):
    with pytest.raises(ValueError, match="A path is empty"):
        pfv.Predictor("")
    assert "empty name" in command("embed", "model", "", status=1).err


READ_WHILE_SAVED = """
import os, sys
from pathlib import Path
from paddle_fused_vit.sources.hub import folder
from paddle_fused_vit.sources.paddleclas import pdparams
path, content, calls = Path(sys.argv[1]), Path(sys.argv[1]).read_bytes(), []
def save_again(frame, event, function):
    if (function.__name__ if event == "c_call" else frame.f_code.co_name) in ("get_tensor", "__setstate__"):
        sys.setprofile(None)
        path.write_bytes(content[: int(float(sys.argv[2]) * len(content))])
os.utime(path, (0, 0))
sys.setprofile(save_again)
try:
    pdparams.read(path) if path.suffix == ".pdparams" else folder._read_tensors([path])
except ValueError as error:
    print(error)
"""


@pytest.mark.parametrize("share_written", [0, 1])
@pytest.mark.parametrize("suffix", [".pdparams", ".safetensors"])
def test_a_checkpoint_that_is_saved_again_while_it_is_read(tmp_path, suffix, share_written):
    path, weights = (tmp_path / "model").with_suffix(suffix), dict(small().weights)
    path.write_bytes(pickle.dumps(weights)) if suffix == ".pdparams" else save_file(weights, path)
    result = subprocess.run([sys.executable, "-c", READ_WHILE_SAVED, path, str(share_written)], capture_output=True)
    assert (result.returncode, b"was written while it was being read" in result.stdout) == (0, True)
