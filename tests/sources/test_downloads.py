"""Downloads, from servers that the tests start."""

import errno
import hashlib
import json
import os
import socket
import threading
from contextlib import contextmanager
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import paddle
import pytest
from helpers import python
from samples import SMALL_SIZES, TIMM_TINY, noise, small

import paddle_fused_vit as pfv
from paddle_fused_vit import sources
from paddle_fused_vit.model import families, reference
from paddle_fused_vit.model.random_weights import random_weights
from paddle_fused_vit.model.spec import ViT
from paddle_fused_vit.sources.hub import download

TINY = "DeiT_tiny_patch16_224"


def save(path, weights):
    paddle.save({name: paddle.to_tensor(array) for name, array in weights.items()}, str(path))
    return path


@pytest.fixture
def serve(tmp_path, monkeypatch):
    """Serves tmp_path/served, and gives the address. The home folder is tmp_path."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")

    @contextmanager
    def serve(handler=SimpleHTTPRequestHandler):
        with HTTPServer(("127.0.0.1", 0), partial(handler, directory=tmp_path / "served")) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield f"http://127.0.0.1:{server.server_port}"
            server.shutdown()

    return serve


def test_published_weights_come_through_paddleclas_cache(tmp_path, monkeypatch, serve):
    spec, file = families.spec_of(TINY), families.url_of(TINY).rpartition("/")[2]
    vit, requests = ViT(spec, random_weights(spec)), []
    whole = save(tmp_path / "served" / file, vit.weights).read_bytes()

    class Handler(SimpleHTTPRequestHandler):
        def copyfile(self, source, output):
            requests.append(self.path)
            output.write(whole[:1000] if len(requests) == 1 else whole)

    with serve(Handler) as address:
        monkeypatch.setattr(families, "url_of", lambda *_: f"{address}/{file}")
        with pytest.raises(OSError, match=f"Can't download .* save it as {tmp_path}/.paddleclas/weights/{file}"):
            pfv.load(TINY)
        assert not os.listdir(tmp_path / ".paddleclas/weights")
        models = [pfv.load(TINY), pfv.Fused_DeiT_tiny_patch16_224(pretrained=True)]
    assert len(requests) == 2
    for model in models:
        x = noise(1, (224, 224))
        np.testing.assert_allclose(model(paddle.to_tensor(x)).numpy(), reference.forward(*vit, x), atol=1e-3)
        assert model.spec.labels[1] == "goldfish, Carassius auratus"
        assert model.spec.preprocessing == spec.preprocessing


def test_two_addresses_that_end_in_the_same_file_name(tmp_path, serve):
    versions = [random_weights(small().spec, seed) for seed in (1, 2)]
    for index, weights in enumerate(versions):
        save(tmp_path / f"served/v{index}/best_model.pdparams", weights)

    def check():
        for index, weights in enumerate(versions):
            url = f"{address}/v{index}/best_model.pdparams"
            model = pfv.Fused_DeiT_tiny_patch16_224(pretrained=url, class_num=10, **SMALL_SIZES)
            np.testing.assert_array_equal(model.head.weight.numpy(), weights["head.weight"])

    with serve() as address:
        check()
    check()  # from the cache


def test_a_hub_that_never_answers(tmp_path):
    download.fetch(TIMM_TINY)
    code = "import sys; from paddle_fused_vit import sources; from paddle_fused_vit.sources.hub import download\n"
    code += "download._PATIENCE = download._PATIENCE_WITH_COPY = 0.5; print(sources.read(sys.argv[1]).spec.class_num)"
    with socket.create_server(("127.0.0.1", 0)) as silent:
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{silent.getsockname()[1]}", "no_proxy": "127.0.0.1"}
        cached = python(code, TIMM_TINY, **hub)
        uncached = python(code, TIMM_TINY, check=False, HF_HUB_CACHE=str(tmp_path), **hub)
    assert cached.stdout == "1000\n" and "Using the copy in its cache" in cached.stderr
    assert "the Hugging Face hub did not give it (timed out)" in uncached.stderr


def test_a_failed_update_leaves_the_cached_copy_in_use(tmp_path, serve):
    files = {file.name: file.read_bytes() for file in download.fetch(TIMM_TINY).iterdir()}
    commit = ["1" * 40]

    class Hub(SimpleHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            listing = {"id": "owner/name", "sha": commit[0], "siblings": [{"rfilename": name} for name in files]}
            self.body = json.dumps(listing).encode() if self.path.startswith("/api/") else files[name]
            self.send_response(403 if commit[0][0] == "2" and name == "model.safetensors" else 200)
            for header in {
                "X-Repo-Commit": commit[0],
                "ETag": hashlib.sha1(self.path.encode()).hexdigest(),
                "Content-Length": len(self.body),
            }.items():
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.body)

    code = "from paddle_fused_vit import sources; print(sources.read('owner/name').spec.class_num)"
    with serve(Hub) as address:
        read = partial(python, code, HF_ENDPOINT=address, HF_HUB_CACHE=str(tmp_path / "cache"))
        assert read().stdout == "1000\n"
        commit[0] = "2" * 40
        assert "the Hugging Face hub did not give it" in read(check=False).stderr
    assert read(HF_HUB_OFFLINE="1").stdout == "1000\n"


def test_a_cache_that_cannot_be_written(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(errno.EACCES, "Permission denied", str(tmp_path))

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    with pytest.raises(PermissionError, match=f"Can't keep {TIMM_TINY} in {tmp_path}. Point HF_HOME"):
        download.fetch(TIMM_TINY)


def test_a_revision():
    commit = download.fetch(TIMM_TINY).name
    for revision in ("main", commit):
        assert download.fetch(TIMM_TINY, revision).name == commit
        assert sources.read(f"{TIMM_TINY}@{revision}").spec == sources.read(TIMM_TINY).spec
    with pytest.raises(FileNotFoundError, match="the Hugging Face hub did not give it"):
        sources.read(f"{TIMM_TINY}@no-such-branch")


def test_an_id_beside_a_folder_named_like_its_owner(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "timm").mkdir()
    assert sources.read(TIMM_TINY).spec.class_num == 1000
    (tmp_path / "timm/mine.pdparams").touch()  # now it may be a mistyped path
    with pytest.raises(FileNotFoundError, match=f"There is no file {TIMM_TINY}"):
        sources.read(TIMM_TINY)
    assert sources.read(f"{TIMM_TINY}@main").spec.class_num == 1000
