"""The checksum that tells whether a weight has changed."""

import itertools

import numpy as np


def checksums(base, arrays):
    held = [base.memory.put(array) for array in arrays]
    sums, address = base.memory.put(np.full(2 * len(arrays), np.nan, np.float32))
    raw = [(start, array.dtype.name, array.shape) for (_, start), array in zip(held, arrays, strict=True)]
    base.core.checksum(raw, address, base.device, base.memory.stream)
    return base.memory.get(sums).view(np.uint64).tolist()


def test_every_byte_counts(base, emulated):
    size = 11 if emulated else 601
    edits = [np.zeros(size, np.int8), *np.eye(size, dtype=np.int8), *np.eye(size, dtype=np.int8) * -128]
    assert len(set(checksums(base, edits))) == len(edits)


def test_the_same_values_in_other_places(base, emulated):
    """Sums of terms that are linear in the position would give all of these one value."""
    rows = np.kron(np.eye(3 if emulated else 5, dtype=np.float32), np.ones(32, np.float32))
    matrices = [rows[list(order)] for order in itertools.permutations(range(len(rows)))]
    assert len(set(checksums(base, matrices + [-matrix for matrix in matrices]))) == 2 * len(matrices)


def test_it_depends_on_neither_the_device_nor_the_address_nor_the_threads(base, set_threads):
    large = np.random.default_rng(0).integers(-128, 128, (1 << 20) + 777, np.int8)
    arrays = [large, *(large[:size] for size in (0, 1, 256, 300))] + [large[:9]] * 190
    on_device, on_host = checksums(base, arrays), np.empty(len(arrays), np.uint64)
    for threads, offset in ((1, 0), (3, 1)):
        set_threads(threads)
        moved = [np.concatenate([array[:offset], array])[offset:] for array in arrays]
        base.core.checksum([(array.ctypes.data, "int8", array.shape) for array in moved], on_host.ctypes.data)
        assert on_host.tolist() == on_device
