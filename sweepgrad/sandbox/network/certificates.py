"""Let the proxy read HTTPS requests, which it must to tell a download from an upload.

A run that opens a file of trusted certificates is given one more: that of an authority which exists only in this
tracer's memory. The proxy checks the real server against the same files, and the system's.
"""

from __future__ import annotations

import contextlib
import functools
import os
import ssl
import tempfile
import threading
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import trustme

SUFFIXES = (".pem", ".crt", ".cer")
VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE", "GIT_SSL_CAINFO")
DEBIANS_BUNDLE = "/etc/ssl/certs/ca-certificates.crt"
MOST_BYTES = 2**22
_making = threading.Lock()


class Certificates:
    def __init__(self) -> None:
        """Its files go to the temporary folder."""
        self._named = {os.path.realpath(os.environ[name]) for name in VARIABLES if os.environ.get(name)}
        self._widened: dict[tuple[str, int], str] = {}  # by path and time
        self._bundles: tuple[str, ...] = ()  # that the run has read

    def to_read(self, path: str) -> str:
        """The file that the run reads in the place of this one."""
        if not (path.endswith(SUFFIXES) or path in self._named) or not os.path.isfile(path):
            return path
        key = (path, (status := os.stat(path)).st_mtime_ns)
        if key not in self._widened:
            text = Path(path).read_bytes() if status.st_size < MOST_BYTES else b""
            is_a_bundle = b"BEGIN CERTIFICATE-" in text and b"PRIVATE KEY" not in text
            self._widened[key] = self._widen(text) if is_a_bundle else path
            self._bundles += (path,) if is_a_bundle else ()
        return self._widened[key]

    def _widen(self, bundle: bytes) -> str:
        with tempfile.NamedTemporaryFile(suffix=".pem", delete=False) as file:
            file.write(bundle + b"\n" + _authority(trusted=True).cert_pem.bytes())
        return file.name

    def towards_the_server(self, verify: bool) -> ssl.SSLContext:
        return _client_context(self._bundles if verify else None)


@functools.cache
def towards_the_run(name: str, trusted: bool) -> ssl.SSLContext:
    """A server that is not `trusted` gets a certificate that the run will not trust either."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.set_alpn_protocols(["http/1.1"])
    _authority(trusted=trusted).issue_cert(name).configure_cert(context)
    return context


def variables() -> dict[str, str]:
    """Where OpenSSL trusts a folder of single certificates, it would never open one with the proxy's in it."""
    if ssl.get_default_verify_paths().cafile is None and os.path.isfile(DEBIANS_BUNDLE):
        return {"SSL_CERT_FILE": DEBIANS_BUNDLE}
    return {}


def _authority(*, trusted: bool) -> trustme.CA:
    with _making:  # The tracer and the proxy's threads must get the same one.
        return _new_authority(trusted)


@functools.cache
def _new_authority(trusted: bool) -> trustme.CA:
    import trustme  # It takes a tenth of a second, and most runs never need it.

    return trustme.CA(organization_name="sweepgrad", organization_unit_name="audit" if trusted else "untrusted server")


@functools.cache
def _client_context(bundles: tuple[str, ...] | None) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    if bundles is None:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    elif folder := ssl.get_default_verify_paths().capath:
        context.load_verify_locations(capath=folder)
    for bundle in bundles or ():
        with contextlib.suppress(OSError):  # It may have gone since.
            context.load_verify_locations(bundle)
    return context
