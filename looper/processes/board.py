"""Shared memory in which a worker shows its supervisor the calls that it has running.

A handler may hold the GIL from its first line, so there is no later chance to send a message. The
file has a region for each worker: a header, a card for each slot, and each card's keys.
"""

import contextlib
import enum
import math
import mmap
import os
import struct
import sys
import threading
import zlib
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

_HEADER = struct.Struct("qqqd")  # the region's size, its slots, the most rows in a call, the lease
_CARD = struct.Struct("qddqqQq")  # the fields of a `Call`, from `place` on
_PLACE = struct.Struct("q")
_THREADS, _THREADS_AT = struct.Struct("qQ"), struct.calcsize("qddq")
_KEY = struct.Struct("I")


class Place(enum.IntEnum):
    NOWHERE = 0
    ON_THREAD = 1
    ON_LOOP = 2  # a coroutine that has the event loop
    AWAITING = 3


class Call(NamedTuple):
    """One call of a handler. `deadline` is on the monotonic clock, which processes share."""

    card: int
    keys_at: int
    place: int
    deadline: float
    timeout: float
    token: int
    native_thread: int
    thread: int
    rows: int


def checksum(key: object) -> int:
    """What stands for a row among those of its claim."""
    return zlib.crc32(repr(key).encode())


class Card:
    """Written only by its slot, and by the threads that the slot's call starts."""

    def __init__(self, memory: mmap.mmap, start: int, at: int, keys_at: int) -> None:
        self.id = start + at
        self._memory, self._at, self._keys_at = memory, at, keys_at

    def begin(
        self, place: Place, deadline: float, timeout: float, token: int, keys: Sequence[object]
    ) -> None:
        for n, key in enumerate(keys):
            _KEY.pack_into(self._memory, self._keys_at + n * _KEY.size, checksum(key))
        threads = threading.get_native_id(), threading.get_ident()
        _CARD.pack_into(
            self._memory, self._at, place, deadline, timeout, token, *threads, len(keys)
        )

    def run_on(self, native_thread: int, thread: int) -> None:
        _THREADS.pack_into(self._memory, self._at + _THREADS_AT, native_thread, thread)

    def move(self, place: Place) -> None:
        _PLACE.pack_into(self._memory, self._at, place)


class Board:
    """The worker's side. Owns the regions, and uses each again once its worker has stopped."""

    def __init__(self, file: int) -> None:
        self._file, self._end = file, 0
        self._lock = threading.Lock()
        self._spare: dict[int, list[tuple[int, mmap.mmap]]] = defaultdict(list)

    @contextlib.contextmanager
    def cards(self, slots: int, rows: int, lease: float) -> Iterator[list[Card]]:
        keys_at, each = _HEADER.size + slots * _CARD.size, rows * _KEY.size
        pages = math.ceil((keys_at + slots * each) / mmap.ALLOCATIONGRANULARITY)
        start, memory = self._region(size := pages * mmap.ALLOCATIONGRANULARITY)
        memory[_HEADER.size : keys_at] = bytes(keys_at - _HEADER.size)
        _HEADER.pack_into(memory, 0, size, slots, rows, lease)
        try:
            yield [
                Card(memory, start, _HEADER.size + n * _CARD.size, keys_at + n * each)
                for n in range(slots)
            ]
        finally:
            _HEADER.pack_into(memory, 0, size, 0, 0, math.inf)
            self._spare[size].append((start, memory))

    def _region(self, size: int) -> tuple[int, mmap.mmap]:
        with self._lock:
            if self._spare[size]:
                return self._spare[size].pop()
            start, self._end = self._end, self._end + size
            os.ftruncate(self._file, self._end)
            return start, mmap.mmap(self._file, size, offset=start)


if sys.platform != "win32":

    def read(file: int) -> tuple[list[Call], float]:
        """The supervisor's side: the calls, and the shortest lease of the workers that run."""
        calls, shortest, start = [], math.inf, 0
        while any(header := os.pread(file, _HEADER.size, start)):
            size, slots, rows, lease = _HEADER.unpack(header)
            if not (size and lease):
                break  # it is being written
            first = start + _HEADER.size
            keys_at, cards = first + slots * _CARD.size, os.pread(file, slots * _CARD.size, first)
            calls += [
                Call(first + n * _CARD.size, keys_at + n * rows * _KEY.size, *fields)
                for n, fields in enumerate(_CARD.iter_unpack(cards))
                if fields[0] and fields[-1]  # the last field to be written
            ]
            start, shortest = start + size, min(shortest, lease)
        return calls, shortest

    def read_keys(file: int, call: Call) -> frozenset[int]:
        data = os.pread(file, call.rows * _KEY.size, call.keys_at)
        return frozenset(each for (each,) in _KEY.iter_unpack(data))
