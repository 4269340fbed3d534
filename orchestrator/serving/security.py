"""Host and Origin checks, security headers, and the limit on the size of request headers."""

import ipaddress
from functools import lru_cache
from typing import override
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

DOCS_PATH = "/docs"
_MAX_HEADER_BYTES = 65_536


def _build_security_headers(image_scheme: str) -> list[tuple[bytes, bytes]]:
    policy = (
        f"default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self' {image_scheme}; "
        "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'"
    )
    return [
        (b"content-security-policy", policy.encode()),
        (b"x-content-type-options", b"nosniff"),
        (b"cross-origin-resource-policy", b"same-origin"),
        (b"cache-control", b"no-cache"),  # The next server on this port may have another model.
    ]


_DEFAULT_HEADERS = _build_security_headers("blob:")  # for the thumbnails of uploaded images
_DOCS_HEADERS = _build_security_headers("data:")  # for the icons in Swagger UI's stylesheet


class OriginCheckMiddleware:
    """Rejects DNS rebinding and cross-site posts, and adds the security headers to each response.

    `loopback_host` is the value of --host for a server on loopback, and None for any other server.
    """

    def __init__(self, app: ASGIApp, loopback_host: str | None) -> None:
        self._app, self._loopback_host = app, loopback_host

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        security_headers = _DOCS_HEADERS if scope["path"] == DOCS_PATH else _DEFAULT_HEADERS

        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                message["headers"] = [*message["headers"], *security_headers]
            await send(message)

        reason = self._get_rejection_reason(scope["method"], Headers(scope=scope))
        app = JSONResponse({"detail": reason}, 403) if reason else self._app
        await app(scope, receive, send_with_headers)

    def _get_rejection_reason(self, method: str, headers: Headers) -> str | None:
        # A website can resolve its own name to 127.0.0.1, which would make it the same origin.
        if self._loopback_host and not _is_loopback(headers.get("host", ""), self._loopback_host):
            return "The Host header must be localhost. Use that name, or start with another --host."
        if method not in ("GET", "HEAD") and _is_cross_origin(headers):
            return "Cross-origin requests are forbidden. Use this server's page, or a script."
        return None


@lru_cache(maxsize=16)
def _is_loopback(host_header: str, loopback_host: str) -> bool:
    try:
        hostname = urlsplit(f"//{host_header}").hostname or ""
        is_known_name = hostname in ("localhost", loopback_host.lower())
        return is_known_name or ipaddress.ip_address(hostname).is_loopback
    except ValueError:
        return False


def _is_cross_origin(headers: Headers) -> bool:
    # Browsers send Sec-Fetch-Site only to localhost and over HTTPS. Scripts send neither header.
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2] != headers.get("host")


class HeaderLimitProtocol(HttpToolsProtocol):
    """uvicorn's httptools protocol, with the header size limit that its slower h11 protocol has."""

    _header_byte_count: int | None = 0  # None while a body is being received

    @override
    def data_received(self, data: bytes | memoryview) -> None:
        if self._header_byte_count is not None:
            if self._header_byte_count > _MAX_HEADER_BYTES:
                self.send_400_response(
                    f"The headers exceed {_MAX_HEADER_BYTES:,} bytes. Send inputs in the body."
                )
                return
            self._header_byte_count += len(data)
        super().data_received(data)

    @override
    def on_headers_complete(self) -> None:
        self._header_byte_count = None
        super().on_headers_complete()

    @override
    def on_message_complete(self) -> None:
        self._header_byte_count = 0
        super().on_message_complete()
