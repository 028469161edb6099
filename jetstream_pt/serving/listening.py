"""Ports and certificates, checked before the model loads so that a mistake costs no waiting."""

import contextlib
import errno
import ipaddress
import logging
import resource
import socket
import ssl
from collections.abc import Iterator

from jetstream_pt.errors import ConfigError
from jetstream_pt.serving.settings import API_KEY_VARIABLE, ServerConfig

logger = logging.getLogger(__name__)


@contextlib.contextmanager
def reserve_ports(config: ServerConfig) -> Iterator[dict[str, socket.socket]]:
    """A socket for each port, by flag name: bound, so the port is ours, but refusing connections until it listens."""
    with contextlib.ExitStack() as stack:
        yield {flag: stack.enter_context(_reserve(config.host, port, flag)) for flag, port in config.ports().items()}


def address_of(sock: socket.socket) -> str:
    host, port = sock.getsockname()[:2]
    return f"[{host}]:{port}" if sock.family == socket.AF_INET6 else f"{host}:{port}"


def is_loopback(sock: socket.socket) -> bool:
    return ipaddress.ip_address(sock.getsockname()[0]).is_loopback


def exposure_warning(config: ServerConfig, loopback: bool) -> str | None:
    if loopback:
        return None
    if not config.api_key:
        return (
            f"--host={config.host} without an API key: anyone who can reach this machine can use the model; "
            f"set --api_key or {API_KEY_VARIABLE}"
        )
    if not config.tls_cert:
        return "the API key crosses the network in clear text: set --tls_cert and --tls_key, or end TLS at a proxy"
    return None


def check_tls(config: ServerConfig) -> None:
    def no_password() -> str:
        raise ConfigError(f"--tls_key {config.tls_key} is encrypted: give the key without a passphrase")

    if config.tls_cert:
        try:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(config.tls_cert, config.tls_key, no_password)
        except OSError as error:
            raise ConfigError(
                f"--tls_cert {config.tls_cert} and --tls_key {config.tls_key} are not a PEM certificate and its key: "
                f"{error.strerror}"
            ) from error


def raise_file_limit(connections: int) -> None:
    """Benchmarks open a connection for each request, and the usual soft limit is 1024 files."""
    wanted = connections + 1024
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if soft == resource.RLIM_INFINITY:
        return
    with contextlib.suppress(ValueError, OSError):  # macOS has a ceiling below its stated hard limit.
        limit = max(soft, wanted) if hard == resource.RLIM_INFINITY else hard
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
        soft = limit
    if soft < wanted:
        logger.warning("only %d files may be open, too few for %d connections: raise `ulimit -n`", soft, connections)


def _reserve(host: str, port: int, flag: str) -> socket.socket:
    try:
        # IPv4 first: it is what clients of "localhost" can be relied on to try.
        family, kind, protocol, _, address = min(socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM))
        sock = socket.socket(family, kind, protocol)
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"--host={host} is not an address of this machine: {error}") from error
    try:
        if family == socket.AF_INET6:
            sock.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        try:
            sock.bind(address)  # Without SO_REUSEADDR, another server that is still loading cannot bind it too.
        except OSError:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)  # Only closed connections may be in the way.
            sock.bind(address)
    except OSError as error:
        sock.close()
        if error.errno == errno.EADDRINUSE:
            raise ConfigError(f"port {port} on {host} is in use: stop what holds it, or change --{flag}") from error
        raise ConfigError(f"cannot listen on --host={host} --{flag}={port}: {error.strerror}") from error
    return sock
