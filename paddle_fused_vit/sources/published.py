"""PaddleClas's published weights, through its own address and cache."""

import tempfile
import urllib.request
from dataclasses import replace
from http.client import HTTPException
from importlib.resources import files
from pathlib import Path

from .. import zoo
from ..spec import ViTSpec


def download(name: str, use_ssld: bool = False) -> Path:
    return fetch(zoo.url_of(name, use_ssld))


def fetch(url: str) -> Path:
    path = Path.home() / ".paddleclas/weights" / url.rpartition("/")[2]
    if path.exists():
        return path
    from rich.console import Console
    from rich.progress import wrap_file

    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with tempfile.TemporaryDirectory(dir=path.parent) as folder, urllib.request.urlopen(url, timeout=30) as reply:
            unfinished, size = Path(folder, path.name), reply.length
            with wrap_file(
                reply, size or 0, description=path.name, console=Console(stderr=True), transient=True
            ) as body:
                written = unfinished.write_bytes(body.read())
            if written < (size or 1):
                raise OSError(f"only {written} bytes came")
            unfinished.replace(path)
    except (OSError, HTTPException) as error:
        raise OSError(f"Can't download {url}: {error}. Fetch it another way and save it as {path}.") from error
    return path


def with_imagenet_labels(spec: ViTSpec) -> ViTSpec:
    if spec.class_num != 1000 or not spec.classifies:
        return spec
    return replace(spec, labels=tuple(files(__package__).joinpath("imagenet1k.txt").read_text("utf-8").splitlines()))
