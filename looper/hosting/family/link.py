"""What a supervisor and a child say to each other: a list of orders, and then an answer."""

import pickle
import socket
import struct
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeAlias

from looper.forks import closed_in_children
from looper.hosting.health.report import Report
from looper.hosting.health.scrapes import Scrape
from looper.processes.supervision import Death, Stack

_LENGTH = struct.Struct("Q")


class Pause(NamedTuple):
    target: int
    paused: bool


class StartScrape(NamedTuple):
    with_tables: bool


class Stop(NamedTuple):
    """Goes with a TERM, which the application may have taken for itself."""


Order: TypeAlias = Pause | Stop | StartScrape | Death


@dataclass(frozen=True)
class Answer:
    """How a child stands.

    Attributes:
        holder: The name under which it holds rows.
        reports: One for each target.
        ready: Every loop has run.
        stalled: A new process would do better.
        running: The rows, and the calls of plain loops, that it has in hand.
        unrecorded: Some rows have finished, with outcomes neither written nor in `unwritten`.
        unwritten: The outcomes that another process can write, if this one is killed.
        inherited: It has dealt with the rows of the deaths up to this number.
        stacks: Of the calls that are past their deadline, by card.
        signalled: A signal has told it to stop.
        failure: What ended its run.
        status: What it is about to exit with, once its run has ended.
    """

    holder: str | None = None
    reports: Sequence[Report] = ()
    ready: bool = False
    stalled: bool = False
    running: int = 0
    unrecorded: bool = False
    unwritten: Sequence[bytes] = ()
    inherited: int = 0
    stacks: Mapping[int, Stack] = field(default_factory=dict)
    signalled: bool = False
    failure: str | None = None
    status: int | None = None
    scrape: Scrape | None = None

    @property
    def memory(self) -> int:
        return (self.reports[0].memory or 0) if self.reports else 0

    @property
    def has_stopped_claiming(self) -> bool:
        return all(report.state == "stopping" for report in self.reports)


class Link:
    """One end of a socket pair. Both processes run as one user, so they may trust pickles."""

    def __init__(self, end: socket.socket) -> None:
        self._socket, self._sending = closed_in_children(end), threading.Lock()
        end.settimeout(None)

    def send(self, message: Sequence[Order] | Answer) -> None:
        data = pickle.dumps(message)
        with self._sending:
            self._socket.sendall(_LENGTH.pack(len(data)) + data)

    def receive(self) -> Any:
        """Raises OSError once the other end has gone."""
        (length,) = _LENGTH.unpack(self._read(_LENGTH.size))
        return pickle.loads(self._read(length))

    def close(self) -> None:
        self._socket.close()

    def _read(self, count: int) -> bytearray:
        data = bytearray()
        while len(data) < count:
            if not (more := self._socket.recv(count - len(data))):
                raise BrokenPipeError
            data += more
        return data
