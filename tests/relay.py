"""A loopback relay in front of a test's own database server, to drop or silence connections."""

import contextlib
import socket
import threading

from sqlalchemy import make_url


class Relay:
    """`on_send(data)` sees what a client sends, and returns True to lose the reply."""

    def __init__(self, url):
        self._target = make_url(url)
        self._listener = socket.create_server(("127.0.0.1", 0))
        port = self._listener.getsockname()[1]
        self.url = self._target.set(port=port).render_as_string()
        self.on_send = lambda data: False
        self.refusing = False
        self._muting = False
        self._sockets, self._muted = set(), set()
        threading.Thread(target=self._accept, daemon=True).start()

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
                    server = socket.create_connection(("127.0.0.1", self._target.port))
                except OSError:
                    client.close()
                    continue
                for each in (client, server):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    self._sockets.add(each)
                    if self._muting:
                        self._muted.add(each)
                for args in ((client, server, True), (server, client, False)):
                    threading.Thread(target=self._pump, args=args, daemon=True).start()

    def _pump(self, source, sink, outbound):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                if source in self._muted:
                    continue
                if outbound and self.on_send(data):
                    source.shutdown(socket.SHUT_RDWR)
                sink.sendall(data)
        # Over a silent network the other side never hears that this one has gone.
        if source not in self._muted:
            self._end(sink)
        self._end(source)
