"""Opens the listening sockets that every front end shares."""

import contextlib
import errno
import ipaddress
import resource
import socket
import ssl

from stoker.checkpoint.pem import plain_pem_file
from stoker.core.checks import quoted
from stoker.core.errors import ConfigError
from stoker.server.settings import Address, Tls

BACKLOG = 4096

_MAX_OPEN_FILES = 65536


def check_distinct(wanted: dict[str, Address | None]) -> None:
    """By flag. Left to the system, a clash would look like another program's."""
    flags: dict[tuple[str, int], str] = {}
    for flag, address in wanted.items():
        if address and address.port:
            first = flags.setdefault((address.host, address.port), flag)
            if first != flag:
                raise ConfigError(f"{first} and {flag} are both {address.port}. Change one.")


def listen(wanted: Address, port_flag: str) -> socket.socket:
    listener = _bind(wanted, port_flag)
    listener.listen(BACKLOG)
    return listener


def reserve(wanted: Address, port_flag: str) -> socket.socket:
    """Holds a port for gRPC, whose servers bind for themselves with SO_REUSEPORT.

    Left to that, they would silently share the port with another server that had it already.
    """
    holder = _bind(wanted, port_flag)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, 1)
    return holder


def _bind(wanted: Address, flag: str) -> socket.socket:
    host, port = wanted.host, wanted.port
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ConfigError(
            f"The host {quoted(host)} is not known. Give --host an address such as 127.0.0.1."
        ) from None
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    bound = socket.socket(family)
    try:
        bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        if family == socket.AF_INET6:
            bound.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, address[0] != "::")
        bound.bind(address)
        return bound
    except OSError as error:
        bound.close()
        if error.errno == errno.EADDRINUSE:
            problem = f"Port {port} is already in use. Stop what uses it, or choose another {flag}."
        elif error.errno == errno.EACCES:
            problem = f"Port {port} needs privileges. Choose a {flag} above 1023."
        elif error.errno == errno.EADDRNOTAVAIL:
            problem = f"{host} is not an address of this machine. Choose another --host."
        else:
            problem = f"Cannot listen on {host}, port {port}: {error.strerror}."
        raise ConfigError(problem) from None


def tls_context(tls: Tls) -> ssl.SSLContext:
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    files = f"{tls.certificate} and {tls.key}"
    try:
        with plain_pem_file(tls.certificate) as certificate, plain_pem_file(tls.key) as key:
            context.load_cert_chain(certificate, key, password=lambda: "")  # Never prompt.
        if files := tls.root or "":
            with plain_pem_file(files) as root:
                context.load_verify_locations(root)
            context.verify_mode = ssl.CERT_REQUIRED
    except ssl.SSLError as error:
        raise ConfigError(
            f"TLS cannot use {files} ({error.reason or 'not PEM'}). Give PEM files that belong "
            "together, and a key with no passphrase."
        ) from None
    except OSError as error:
        raise ConfigError(f"TLS cannot read {files}: {error.strerror}.") from None
    return context


def target_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_on_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def allow_many_connections() -> None:
    """The usual limit of 1,024 open files is below one GPU's batch."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
