"""The proxy in a rank's tracer. It has a port on loopback for each address that the run has tried to reach."""

import contextlib
import socket
import threading
from collections.abc import Callable

from sweepgrad.folder.round import Journal
from sweepgrad.sandbox.network.certificates import Certificates
from sweepgrad.sandbox.network.destinations import Destinations, is_this_machine

NO_SERVICE = 0  # a port on which nothing can listen


class Proxy:
    def __init__(self, destinations: Destinations, certificates: Certificates, journal: Journal) -> None:
        self.destinations, self.certificates, self.journal = destinations, certificates, journal
        self._ports: dict[tuple[str, int], int] = {}
        self._sinks: dict[tuple[str, int], int] = {}

    def note_held(self, host: str, port: int, what: str) -> None:
        self.journal.note("held", what=what, to=f"[{host}]:{port}" if ":" in host else f"{host}:{port}")

    def port_for(self, host: str, port: int) -> int:
        from sweepgrad.sandbox.network.conversation import Conversation  # Most runs reach for nothing.

        def accept(listener: socket.socket) -> None:
            while True:
                with contextlib.suppress(OSError):
                    _in_a_thread(Conversation(self, listener.accept()[0], host, port).run)

        if (host, port) not in self._ports:
            listener = socket.create_server(("127.0.0.1", 0), backlog=socket.SOMAXCONN)
            self._ports[host, port] = listener.getsockname()[1]
            _in_a_thread(lambda: accept(listener))
        return self._ports[host, port]

    def sink_for(self, host: str, port: int) -> int:
        """A UDP port of that host at which packets do nothing."""

        def note_the_first(sink: socket.socket) -> None:
            sink.recv(1)
            self.note_held(host, port, "packets")
            while True:
                sink.recv(1)

        if not is_this_machine(host):
            return NO_SERVICE
        if (host, port) not in self._sinks:
            sink = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET, socket.SOCK_DGRAM)
            sink.bind((host, 0))
            self._sinks[host, port] = sink.getsockname()[1]
            _in_a_thread(lambda: note_the_first(sink))
        return self._sinks[host, port]


def _in_a_thread(work: Callable[[], None]) -> None:
    threading.Thread(target=work, daemon=True).start()
