"""Prepares pictures on other threads, within a bound on the pixels that are in memory at once."""

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing, contextmanager
from functools import partial
from typing import Any

import numpy as np
from PIL import Image

from ..model.arrays import Array
from ..model.processing import Preprocessing
from ..runtime import release_free_memory
from .decoding import as_shown, opened, read_whole
from .finding import is_open_file
from .images import UnreadableImageError, mode_of, reading, to_tensor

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
        self._share = _MOST_PIXELS // threads

    def submit(self, image: Any) -> Future[Array]:
        """Takes its own copy at once, so the caller may reuse a buffer, close a file or seek on."""
        try:
            with reading(image):
                if isinstance(image, str):
                    return self._threads.submit(self._decode, image, image)
                if isinstance(image, np.ndarray | Image.Image):
                    with opened(image) as picture:
                        pixels = picture.width * picture.height
                        return self._submit_copy(pixels, lambda: partial(self._resize, self._own(picture)))
                content = read_whole(image) if is_open_file(image) else bytes(image)
                return self._submit_copy(len(content) // 4, lambda: partial(self._decode, image, content))
        except UnreadableImageError as error:  # reported in this picture's turn
            failed: Future[Array] = Future()
            failed.set_exception(error)
            return failed

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)

    def _submit_copy(self, pixels: int, make_job: Callable[[], Callable[[], Array]]) -> Future[Array]:
        """The job holds a copy, of the size of so many pixels, until it is done."""
        self._waiting.take(pixels)
        try:
            future = self._threads.submit(make_job())
        except BaseException:
            self._waiting.give_back(pixels)
            raise
        future.add_done_callback(lambda _: self._waiting.give_back(pixels))
        return future

    def _own(self, picture: Image.Image) -> Image.Image:
        """As it is shown, and in memory that the caller does not have."""
        shown = as_shown(picture, mode_of(self._settings))
        return shown.copy() if shown is picture else shown

    def _resize(self, shown: Image.Image) -> Array:
        with reading(shown), closing(shown):
            return to_tensor(shown, self._settings)

    def _decode(self, image: Any, content: bytes | str) -> Array:
        with reading(image), opened(content) as picture:
            pixels = picture.width * picture.height
            with self._decoding.taken(pixels):
                try:
                    return to_tensor(as_shown(picture, mode_of(self._settings)), self._settings)
                finally:
                    picture.close()  # an error's traceback would keep its pixels
                    if pixels > self._share:  # or each thread's heap keeps the largest picture that it has had
                        release_free_memory()
