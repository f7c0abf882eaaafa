"""Knows which weights nobody can have written to, so that the ops need not read them again.

The ops compare a checksum of every weight on every call, unless it is sealed. A weight is sealed only
while one `Table` holds it and nothing else does, and taking it out of the table breaks the seal. So
a holder that this module does not recognise costs time, and never gives a stale answer.
"""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from functools import cache
from typing import Any, NamedTuple

import paddle

from . import glue

EagerTensor = paddle.base.core.eager.Tensor

tables: weakref.WeakSet["Table"] = weakref.WeakSet()
replacements = 0  # how often any table's weight gave way to another object
_broken_seals = 0

# No weight may leave its table between the count of its holders and its seal.
_lock = threading.RLock()
os.register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


class OwnReference(weakref.ref[paddle.Tensor]):
    """A weak reference of a tensor's own `set_value`, which is held only if that is."""


def _references(owner: Mapping[str, Any], key: str) -> int:
    return sys.getrefcount(owner[key])


def _other_references(owner: Mapping[str, Any], key: str) -> int:
    """To owner[key], besides the owner's. Python's versions differ in how many the counting itself makes."""
    return _references(owner, key) - _references({key: object()}, key) if key in owner else 0


class Table(MutableMapping[str, Any]):
    """In the place of a layer's `_parameters` or `_buffers`. It is no dict, so every read passes __getitem__."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, tensors: Mapping[str, Any] | None = None) -> None:
        self._tensors = dict(tensors or {})
        self._sealed: set[str] = set()
        self._addresses: dict[str, int] = {}  # where each weight was when an op last took it
        self._readers: dict[str, weakref.WeakSet[Any]] = {}
        tables.add(self)

    def __getitem__(self, key: str) -> Any:
        with _lock:
            self._unseal(key)
            return self._tensors[key]

    def __setitem__(self, key: str, tensor: Any) -> None:
        global replacements
        with _lock:
            self._unseal(key)
            # While it traces, Paddle puts a graph's values in the table, and then the weights again.
            before = self._tensors.get(key)
            if isinstance(before, EagerTensor) and not isinstance(tensor, paddle.pir.Value) and tensor is not before:
                self._readers.pop(key, None)
                replacements += 1
            self._tensors[key] = tensor

    def __delitem__(self, key: str) -> None:
        if key in self:
            self[key] = None
        del self._tensors[key]

    def __contains__(self, key: object) -> bool:
        return key in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)

    def copy(self) -> dict[str, Any]:
        return dict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Table, (self.copy(),)

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        """Frees the packed copy with its weights, not at the next call of an op."""
        if is_finalizing():  # this module's globals may be gone by then
            return
        for key, address in self._addresses.items():
            self._unseal(key)
            glue.forget(address)

    def refresh(self) -> None:
        """Called before a graph reads the table, for one whose tensors are made from others."""

    def _unseal(self, key: str) -> None:
        global _broken_seals
        if key in self._sealed:
            glue.unseal(self._addresses[key])
            self._sealed.remove(key)
            _broken_seals += 1

    def _is_held_elsewhere(self, key: str) -> bool:
        """Through the weight itself, its set_value, the handle that get_tensor() gives, or a weak reference."""
        return (
            _other_references(self._tensors, key) != len(self._readers.get(key, ()))
            or _other_references(vars(self._tensors[key]), "set_value") > 0
            or _other_references({key: self._tensors[key].get_tensor()}, key) > 0
            or any(type(reference) is not OwnReference for reference in weakref.getweakrefs(self._tensors[key]))
        )


def take_over(layer: paddle.nn.Layer) -> None:
    layer._parameters, layer._buffers = Table(layer._parameters), Table(layer._buffers)


class Slot(NamedTuple):
    """Where a weight is, whichever object that is at the time."""

    table: Table
    key: str

    def peek(self) -> Any:
        """The weight with its seal intact, for callers that neither write to it nor keep it."""
        return self.table._tensors.get(self.key)

    def add_reader(self, reader: object) -> None:
        """`reader` has one reference to the weight for as long as it lives, and only ever reads it."""
        self.table._readers.setdefault(self.key, weakref.WeakSet()).add(reader)


@cache
def _unshared() -> paddle.Tensor:
    """For the op to compare its own counts with, since they depend on Paddle's version."""
    return paddle.to_tensor([0.0], place="cpu")


class Custody:
    """The weights of one op."""

    def __init__(self, slots: Iterable[Slot]) -> None:
        self.slots = list(slots)
        self._all_sealed_at: int | None = None  # a value of _broken_seals

    def __reduce__(self) -> tuple[Any, ...]:
        return Custody, (self.slots,)

    def peek(self) -> list[Any]:
        return [table._tensors[key] for table, key in self.slots]

    @property
    def untouched(self) -> bool:
        """Whether the last seal() left all of them sealed, and they still are."""
        return self._all_sealed_at == _broken_seals

    def seal(self) -> None:
        """Seals those that nobody else holds."""
        if self.untouched:
            return
        with _lock:
            unsealed = [slot for slot in self.slots if slot.key not in slot.table._sealed]
            unheld = [slot for slot in unsealed if self._is_unheld(slot)]
            if unheld:  # the op counts the holders that Python can't see
                sealed = glue.run_on_list("fused_vit_seal", [*(slot.peek() for slot in unheld), _unshared()])
                for (table, key), is_sealed in zip(unheld, sealed, strict=True):
                    if is_sealed:
                        table._sealed.add(key)
            if all(key in table._sealed for table, key in unsealed):
                self._all_sealed_at = _broken_seals

    def forget(self) -> None:
        """Has the next call read and pack all the weights again."""
        for table, key in self.slots:
            if table[key]._is_initialized():
                glue.forget(table[key].data_ptr())

    @staticmethod
    def _is_unheld(slot: Slot) -> bool:
        table, key = slot
        if not isinstance(slot.peek(), EagerTensor) or not slot.peek()._is_initialized():
            return False
        table._addresses[key] = slot.peek().data_ptr()
        return slot.peek().is_contiguous() and not table._is_held_elsewhere(key)
