"""A TCP relay to one of the tests' own servers, which can freeze or drop a connection."""

import socket
import threading
from contextlib import suppress


class Proxy:
    def __init__(self, port):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._target = port
        self._sockets = []
        self.port = self._listener.getsockname()[1]
        self.flowing = threading.Event()
        self.flowing.set()
        self.cut_answer_at = None  # Drop the connection, once, where an answer holds these bytes.
        self.lose_answer_to = None  # A test on requests; the first that passes it loses its answer.
        self.dropped = threading.Event()
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with suppress(OSError):
            while True:
                client = self._listener.accept()[0]
                self._sockets.append(client)
                try:
                    server = socket.create_connection(("127.0.0.1", self._target))
                except OSError:
                    client.close()
                    continue
                self._sockets.append(server)
                doomed = threading.Event()
                for ends in ((client, server, False, doomed), (server, client, True, doomed)):
                    ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                    threading.Thread(target=self._transfer, args=ends, daemon=True).start()

    def _transfer(self, source, destination, is_answer, doomed):
        with suppress(OSError):
            while data := source.recv(65536):
                self.flowing.wait()
                if not is_answer and (test := self.lose_answer_to) and test(data):
                    self.lose_answer_to = None
                    doomed.set()
                if is_answer and (marker := self.cut_answer_at) and marker in data:
                    self.cut_answer_at = None
                    destination.sendall(data.partition(marker)[0])
                    doomed.set()
                if is_answer and doomed.is_set():
                    self.dropped.set()
                    break
                destination.sendall(data)
        self._shut(source, destination)
        source.close()

    def _shut(self, *ends):
        for end in ends:
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def cut(self):
        """Drop every connection that is open now."""
        ends, self._sockets = self._sockets, []
        self._shut(*ends)

    def close(self):
        self.flowing.set()
        self._shut(self._listener, *self._sockets)
        for end in (self._listener, *self._sockets):
            end.close()
