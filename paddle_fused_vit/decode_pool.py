"""Prepares pictures on other threads, within a bound on the pixels that are in memory at once."""

import threading
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image

from .decoding import as_shown, opened, read_whole
from .finding import BYTES, is_open_file
from .images import UnreadableImageError, mode_of, reading, to_tensor
from .processing import Preprocessing
from .spec import Array

# Ten photographs of 12 megapixels. Pillow holds a pixel in 4 bytes, and twice while it is turned or put on white.
_MOST_PIXELS = 120_000_000


class _Budget:
    """A picture that is over the whole of it goes alone."""

    def __init__(self) -> None:
        self._used, self._changed = 0, threading.Condition()

    def take(self, pixels: int) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._used or self._used + pixels <= _MOST_PIXELS)
            self._used += pixels

    def give_back(self, pixels: int) -> None:
        with self._changed:
            self._used -= pixels
            self._changed.notify_all()

    @contextmanager
    def taken(self, pixels: int) -> Iterator[None]:
        self.take(pixels)
        try:
            yield
        finally:
            self.give_back(pixels)


class DecodePool:
    def __init__(self, settings: Preprocessing, threads: int) -> None:
        self._settings, self._threads = settings, ThreadPoolExecutor(threads, "decode")
        # Two, since a worker must not wait for pixels that only a job behind it in the queue gives back.
        self._decoding, self._waiting = _Budget(), _Budget()

    def submit(self, image: Any) -> Future[Array]:
        """Takes its own copy at once, so the caller may reuse a buffer, close a file or seek on."""
        try:
            with reading(image):
                if isinstance(image, np.ndarray | Image.Image):
                    return self._submit_copy(image)
                content = read_whole(image) if is_open_file(image) else image
        except UnreadableImageError as error:  # reported in this picture's turn
            failed: Future[Array] = Future()
            failed.set_exception(error)
            return failed
        return self._threads.submit(self._decode, image, bytes(content) if isinstance(content, BYTES) else content)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)

    def _decode(self, image: Any, content: bytes | str) -> Array:
        with reading(image), opened(content) as picture, self._decoding.taken(picture.width * picture.height):
            try:
                return to_tensor(as_shown(picture, mode_of(self._settings)), self._settings)
            finally:
                picture.close()  # before its pixels are given back; an error's traceback would keep them too

    def _submit_copy(self, image: Array | Image.Image) -> Future[Array]:
        with opened(image) as picture:
            pixels = picture.width * picture.height
            self._waiting.take(pixels)
            try:
                shown = as_shown(picture, mode_of(self._settings))
                shared = shown is image or shown.readonly  # as one that Pillow has laid over an array
                future = self._threads.submit(self._resize, shown.copy() if shared else shown)
            except BaseException:
                self._waiting.give_back(pixels)
                raise
        future.add_done_callback(lambda _: self._waiting.give_back(pixels))
        return future

    def _resize(self, shown: Image.Image) -> Array:
        with reading(shown):
            return to_tensor(shown, self._settings)
