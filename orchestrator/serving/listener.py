"""The server's listening socket. Imports no torch, so it can be bound before the model loads."""

import errno
import ipaddress
import socket
from dataclasses import dataclass

from orchestrator.errors import InputError

_DEFAULT_PORTS = range(8000, 8020)


@dataclass(frozen=True)
class ListeningSocket:
    host: str  # the value of --host
    socket: socket.socket

    @property
    def is_loopback(self) -> bool:
        return self._address.is_loopback

    @property
    def url(self) -> str:
        """The URL for clients on this machine."""
        host = self.host
        if self._address.is_unspecified:
            host = "127.0.0.1" if self._address.version == 4 else "::1"
        return f"http://{f'[{host}]' if ':' in host else host}:{self.socket.getsockname()[1]}"

    @property
    def _address(self) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
        return ipaddress.ip_address(self.socket.getsockname()[0])


def open_listening_socket(host: str, port: int | None) -> ListeningSocket:
    """Listen on `host` and `port`. None selects the first free port from 8000, and 0 any port."""
    if not host.strip():  # An empty host would bind all interfaces.
        raise InputError("--host is empty. Pass an address of this machine, or omit it.")
    if port is not None and port not in range(2**16):
        raise InputError(f"--port {port} is out of range. Use a port from 0 to 65535.")
    candidate_ports = _DEFAULT_PORTS if port is None else [port]
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    for candidate_port in candidate_ports:
        try:
            server_socket = socket.create_server((host, candidate_port), family=family)
        except (OSError, TypeError) as error:  # TypeError: `host` cannot be encoded.
            if getattr(error, "errno", None) in (errno.EADDRINUSE, errno.EACCES):
                continue
            raise InputError(
                f"Cannot listen on --host {host}. Use an address of this machine, such as "
                "127.0.0.1, or 0.0.0.0 for all interfaces."
            ) from None
        # Connections inherit this option. Without it, each response waits 40 ms for a delayed ACK.
        server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return ListeningSocket(host, server_socket)
    raise InputError(
        f"Port {candidate_ports[0]} is in use or not permitted. Choose another with --port."
    )
