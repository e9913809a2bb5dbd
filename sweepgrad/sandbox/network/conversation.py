"""One connection of a run, through the proxy. Each HTTP request is either passed on, or answered here."""

from __future__ import annotations

import contextlib
import re
import select
import socket
import ssl
import time
from collections.abc import Iterator
from typing import Protocol
from urllib.parse import urlsplit

import h11

from sweepgrad.sandbox.network import answers, certificates
from sweepgrad.sandbox.network.certificates import Certificates
from sweepgrad.sandbox.network.destinations import Destinations
from sweepgrad.sandbox.network.reading import Request, only_reads

CHUNK = 2**18
TLS_HANDSHAKE = b"\x16"
HTTP_REQUEST = re.compile(rb"[A-Z]+( (/|\* |https?://)|$)|CONNECT ")
SILENCE_S = 5  # A client that says nothing for this long waits for the server to begin, as with SMTP or MySQL.
DIAL_S = 30
BUNDLE_S = 0.5  # curl reads the certificates that it trusts only after it has begun the handshake.
MOST_LOOKED_AT = 2**22  # bytes of a request's body


class Side:
    """A socket, and how far HTTP has got on it."""

    def __init__(self, connection: socket.socket, role: type[h11.CLIENT] | type[h11.SERVER]) -> None:
        self.socket, self.http = connection, h11.Connection(role, max_incomplete_event_size=CHUNK)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)

    def receive(self) -> h11.Event | type[h11.PAUSED]:
        while (event := self.http.next_event()) is h11.NEED_DATA:
            self.http.receive_data(self.socket.recv(CHUNK))
        return event  # type: ignore[return-value]

    def body(self) -> Iterator[h11.Data]:
        while isinstance(event := self.receive(), h11.Data):
            yield event

    def send(self, *events: h11.Event) -> None:
        for event in events:
            self.socket.sendall(self.http.send(event) or b"")

    def goes_on(self) -> bool:
        """Once a request has been answered."""
        if done := self.http.our_state is self.http.their_state is h11.DONE:
            self.http.start_next_cycle()
        return done


class OfTheRun(Protocol):
    """What all of a run's connections share."""

    destinations: Destinations
    certificates: Certificates

    def note_held(self, host: str, port: int, what: str) -> None: ...


class Conversation:
    def __init__(self, proxy: OfTheRun, client: socket.socket, host: str, port: int) -> None:
        self.proxy, self.client = proxy, client
        self.address = (host, port)  # that the run connected to. It may be the site's own proxy.
        self.name, self.port = host, port  # of the server that the run means, as far as it has said
        self.tunnel: h11.Request | None = None  # the CONNECT by which the site's proxy leads there
        self.is_secure, self.is_trusted = False, True
        self.server: Side | None = None

    def run(self) -> None:
        """If the server fails, the run sees its connection close."""
        with contextlib.suppress(OSError, h11.ProtocolError, ValueError):
            self._begin()
        self.client.close()
        if self.server:
            self.server.socket.close()

    def _begin(self) -> None:
        first = self.client.recv(CHUNK, socket.MSG_PEEK) if _readable([self.client], SILENCE_S) else None
        if first == b"":
            return
        is_tls = first is not None and first.startswith(TLS_HANDSHAKE)
        if first and is_tls:
            self.name = _server_name(first) or self.name
        if self.proxy.destinations.is_open(self.name, self.port):
            return self._relay()
        if is_tls:
            self._shake_hands()
        elif first is None or not HTTP_REQUEST.match(first):
            return self._hold_the_connection()
        self._serve()

    def _hold_the_connection(self) -> None:
        self.proxy.note_held(self.name, self.port, "a connection")

    def _shake_hands(self) -> None:
        """With the server first, to see whether it is to be trusted."""
        self.is_secure = True
        if not self._connects_with_trust():
            time.sleep(BUNDLE_S)
            if not self._connects_with_trust():
                self.is_trusted = False
                self._connect()
        try:
            context = certificates.towards_the_run(self.name, self.is_trusted)
            self.client = context.wrap_socket(self.client, server_side=True)
        except OSError:  # Its authorities may be built in, or lie in a folder of its own.
            self._hold_the_connection()
            raise

    def _connects_with_trust(self) -> bool:
        try:
            self._connect()
        except ssl.SSLCertVerificationError:
            return False
        return True

    def _serve(self) -> None:
        client = Side(self.client, h11.SERVER)
        while isinstance(head := self._next_request(client), h11.Request):
            if head.method == b"CONNECT" and not self.tunnel:
                return self._enter_the_tunnel(client, head)
            if head.http_version >= b"2" or (b"upgrade", b"websocket") in head.headers:
                return self._hold_the_connection()
            self._answer_or_pass_on(client, head)
            if not client.goes_on():
                return

    def _next_request(self, client: Side) -> object:
        try:
            return client.receive()
        except h11.RemoteProtocolError:
            self._hold_the_connection()
            raise

    def _enter_the_tunnel(self, client: Side, head: h11.Request) -> None:
        target = urlsplit(f"//{head.target.decode()}")
        self.tunnel, self.name, self.port = head, target.hostname or "", target.port or 0
        client.receive()
        client.send(h11.Response(status_code=200, headers=[]))
        self._begin()

    def _answer_or_pass_on(self, client: Side, head: h11.Request) -> None:
        if client.http.they_are_waiting_for_100_continue:
            client.send(h11.InformationalResponse(status_code=100, headers=[]))
        rest, start = client.body(), bytearray()
        for data in rest:
            start += data.data
            if len(start) > MOST_LOOKED_AT:
                break
        request = self._request(head, bytes(start))
        is_a_read = only_reads(request)
        is_allowed = self.proxy.destinations.allows_request(request.host, request.port, request.path)
        if is_allowed or (is_a_read and not answers.is_about_something_made_up(request)):
            return self._pass_on(client, head, request.body, rest)
        for _ in rest:
            pass
        if not is_a_read:
            self.proxy.note_held(request.host, request.port, f"{request.method} {request.path}")
        status, headers, body = answers.to(request)
        client.send(h11.Response(status_code=status, headers=[*headers.items(), ("Content-Length", str(len(body)))]))
        client.send(h11.Data(b"" if request.method == "HEAD" else body), h11.EndOfMessage())

    def _request(self, head: h11.Request, body: bytes) -> Request:
        target, scheme = head.target.decode("latin-1"), "https" if self.is_secure else "http"
        if target.startswith("/"):  # To a site's proxy, it is the whole URL.
            target = f"{scheme}://{dict(head.headers).get(b'host', self.name.encode()).decode('latin-1')}{target}"
        return Request(
            head.method.decode(), urlsplit(target), body, frozenset(name.decode() for name, _ in head.headers)
        )

    def _pass_on(self, client: Side, head: h11.Request, start: bytes, rest: Iterator[h11.Data]) -> None:
        if not self.is_secure and not self.tunnel and head.target.startswith(b"/"):
            self.name = self._request(head, b"").host
        server = self.server if self.server and not _has_closed(self.server.socket) else self._connect()
        headers = [(name, value) for name, value in _with_a_host(head, self.name.encode()) if name.lower() != b"expect"]
        server.send(h11.Request(method=head.method, target=head.target, headers=headers), h11.Data(start))
        for data in rest:
            server.send(data)
        server.send(h11.EndOfMessage())
        while isinstance(response := server.receive(), h11.InformationalResponse):
            pass
        if not isinstance(response, h11.Response):
            raise ConnectionResetError
        client.send(h11.Response(status_code=response.status_code, reason=response.reason, headers=response.headers))
        for data in server.body():
            client.send(data)
        client.send(h11.EndOfMessage())
        if not server.goes_on():
            server.socket.close()
            self.server = None

    def _connect(self) -> Side:
        if self.server:
            self.server.socket.close()
        connection = self._dial()
        if self.is_secure:
            context = self.proxy.certificates.towards_the_server(verify=self.is_trusted)
            connection = context.wrap_socket(connection, server_hostname=self.name)
        connection.settimeout(None)
        self.server = Side(connection, h11.CLIENT)
        return self.server

    def _dial(self) -> socket.socket:
        try:
            connection = socket.create_connection(self.address, DIAL_S)
        except OSError:
            if self.tunnel or self.name == self.address[0]:
                raise
            # The run took its first address for good, and so will not try the name's others by itself.
            connection = socket.create_connection((self.name, self.port), DIAL_S)
        if self.tunnel:
            sites = Side(connection, h11.CLIENT)
            headers = _with_a_host(self.tunnel, self.tunnel.target)
            sites.send(h11.Request(method="CONNECT", target=self.tunnel.target, headers=headers), h11.EndOfMessage())
            if getattr(sites.receive(), "status_code", None) != 200:
                raise ConnectionRefusedError
        return connection

    def _relay(self) -> None:
        """Both ways, unread."""
        server = self._connect().socket
        other = {self.client: server, server: self.client}
        while other:
            for source in _readable(list(other), None):
                if data := source.recv(CHUNK):
                    other[source].sendall(data)
                else:
                    other.pop(source).shutdown(socket.SHUT_WR)


def _with_a_host(request: h11.Request, host: bytes) -> list[tuple[bytes, bytes]]:
    """Its headers. It goes on as HTTP/1.1, which needs this one, and may have come as HTTP/1.0, which does not."""
    headers = request.headers.raw_items()
    return headers if b"host" in dict(request.headers) else [*headers, (b"Host", host)]


def _server_name(hello: bytes) -> str | None:
    """That a client's first TLS message asks for. The handshake that reads it goes no further."""
    names: list[str | None] = [None]
    context, incoming = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), ssl.MemoryBIO()
    context.sni_callback = lambda client, name, context: names.append(name)
    incoming.write(hello)
    with contextlib.suppress(ssl.SSLError):
        context.wrap_bio(incoming, ssl.MemoryBIO(), server_side=True).do_handshake()
    return names[-1]


def _readable(sockets: list[socket.socket], seconds: float | None) -> list[socket.socket]:
    poll = select.poll()  # select() fails for a descriptor over 1023.
    for one in sockets:
        poll.register(one, select.POLLIN)
    ready = dict(poll.poll(None if seconds is None else 1000 * seconds))
    return [one for one in sockets if one.fileno() in ready]


def _has_closed(server: socket.socket) -> bool:
    """While no request was under way."""
    poll = select.poll()
    poll.register(server, select.POLLRDHUP)
    return bool(poll.poll(0))
