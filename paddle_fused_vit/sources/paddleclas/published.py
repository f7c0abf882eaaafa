"""PaddleClas's published weights, through its own address and cache."""

import hashlib
import urllib.parse
import urllib.request
from http.client import HTTPException
from pathlib import Path

from ...files import replacing
from ...model import families


def download(name: str, use_ssld: bool = False) -> Path:
    """PaddleClas's own files lie where it looks for them."""
    return _fetch(families.url_of(name, use_ssld), "")


def fetch(url: str) -> Path:
    """Any other address gets a folder of its own, since many end in the same file name."""
    published = any(url == families.url_of(name, use_ssld) for name in families.ZOO for use_ssld in (False, True))
    return _fetch(url, "" if published else hashlib.sha256(url.encode()).hexdigest()[:16])


def _fetch(url: str, subfolder: str) -> Path:
    name = Path(urllib.parse.urlsplit(url).path).name or "model.pdparams"
    path = Path.home() / ".paddleclas/weights" / subfolder / name
    if path.exists():
        return path
    from rich.console import Console
    from rich.progress import wrap_file

    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with replacing(path) as unfinished, urllib.request.urlopen(url, timeout=30) as reply:
            size = reply.length
            with wrap_file(
                reply, size or 0, description=path.name, console=Console(stderr=True), transient=True
            ) as body:
                written = unfinished.write_bytes(body.read())
            if written < (size or 1):
                raise OSError(f"only {written} bytes came")
    except (OSError, HTTPException) as error:
        raise OSError(f"Can't download {url}: {error}. Fetch it another way and save it as {path}.") from error
    return path
