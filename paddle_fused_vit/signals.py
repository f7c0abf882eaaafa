"""Lets a process that is told to stop finish its files first."""

import signal
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

# As Docker, systemd and batch schedulers stop a process, and as a closed terminal does.
_TERMINATIONS = [signal.Signals[name] for name in ("SIGTERM", "SIGHUP") if hasattr(signal, name)]


@contextmanager
def _diverted(signals: Iterable[signal.Signals], meanwhile: Callable[[], None]) -> Iterator[None]:
    """The first of these signals to come gets its own handler only at the end. Only the main thread sees any."""
    received: list[int] = []

    def note(number: int, _: object) -> None:
        received.append(number)
        meanwhile()

    on_main_thread = threading.current_thread() is threading.main_thread()
    handlers = {number: signal.signal(number, note) for number in signals if on_main_thread}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


@contextmanager
def stoppable() -> Iterator[None]:
    """A signal that would end the process at once first acts as Ctrl-C does, and ends it when the block is left."""

    def interrupt() -> None:
        raise KeyboardInterrupt

    with _diverted([number for number in _TERMINATIONS if signal.getsignal(number) is signal.SIG_DFL], interrupt):
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C and the like wait until the block is left."""
    known = [number for number in (signal.SIGINT, *_TERMINATIONS) if signal.getsignal(number) is not None]
    with _diverted(known, lambda: None):
        yield
