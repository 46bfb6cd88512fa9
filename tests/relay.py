"""A loopback relay in front of a test's own database server, to delay, drop or silence traffic."""

import contextlib
import queue
import socket
import threading
import time

from sqlalchemy import make_url


class Relay:
    """Every public attribute but `url` can be set while it runs.

    - `delay` is the latency each way, in seconds. It does not limit bandwidth.
    - `round_trips` counts the times that a client began to speak, first or after a reply.
    - `target_port` is the local port that new connections go to.
    - `on_send(data)` sees what a client sends, and returns True to lose the reply.
    - `answer(data)` sees it first, and may return bytes to send back in the server's place.
    """

    def __init__(self, url, delay=0.0):
        target = make_url(url)
        self._listener = socket.create_server(("127.0.0.1", 0))
        port = self._listener.getsockname()[1]
        self.url = target.set(port=port).render_as_string()
        self.target_port = target.port
        self.delay = delay
        self.round_trips = 0
        self._counting = threading.Lock()
        self._awaiting_reply = set()
        self.on_send = lambda data: False
        self.answer = lambda data: None
        self.refusing = False
        self._muting = False
        self._sockets, self._muted = set(), set()
        threading.Thread(target=self._accept, daemon=True).start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def drop(self):
        """End every connection, as an idle timeout or a failover does."""
        for each in self._sockets.copy():
            self._end(each)

    def silence(self):
        """Swallow all traffic. Connections made until `restore` stay silent for good."""
        self._muting = True
        self._muted |= self._sockets.copy()

    def restore(self):
        self._muting = self.refusing = False

    def close(self):
        self._end(self._listener)
        self.drop()

    def _end(self, each):
        self._sockets.discard(each)
        self._muted.discard(each)
        self._awaiting_reply.discard(each)
        with contextlib.suppress(OSError):
            each.shutdown(socket.SHUT_RDWR)
        each.close()

    def _accept(self):
        with contextlib.suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                try:
                    if self.refusing:
                        raise ConnectionRefusedError
                    server = socket.create_connection(("127.0.0.1", self.target_port))
                except OSError:
                    client.close()
                    continue
                for each in (client, server):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._sockets.add(each)
                    if self._muting:
                        self._muted.add(each)
                for args in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._read, args=args, daemon=True).start()

    def _read(self, source, sink, outbound):
        """Queue what arrives, each piece with the time at which it is to be passed on."""
        in_flight = queue.SimpleQueue()
        threading.Thread(target=self._write, args=(source, sink, in_flight), daemon=True).start()
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if source in self._muted:
                    continue
                if outbound and (reply := self.answer(data)):
                    source.sendall(reply)
                    continue
                if outbound:
                    self._count_request(source)
                    if self.on_send(data):
                        source.shutdown(socket.SHUT_RDWR)
                else:
                    self._awaiting_reply.discard(sink)
                in_flight.put((time.monotonic() + self.delay, data))
        in_flight.put(None)

    def _count_request(self, client):
        with self._counting:
            if client not in self._awaiting_reply:
                self._awaiting_reply.add(client)
                self.round_trips += 1

    def _write(self, source, sink, in_flight):
        with contextlib.suppress(OSError):
            while piece := in_flight.get():
                due, data = piece
                if (wait := due - time.monotonic()) > 0:
                    time.sleep(wait)
                sink.sendall(data)
        # Over a silent network the other side never hears that this one has gone.
        if source not in self._muted:
            self._end(sink)
        self._end(source)
