"""Opens the listening socket that every front end shares."""

import contextlib
import errno
import resource
import socket

from stoker.core.checks import quoted
from stoker.core.errors import ConfigError

BACKLOG = 4096

_MAX_OPEN_FILES = 65536


def listen(host: str, port: int) -> socket.socket:
    try:
        found = socket.getaddrinfo(host.strip("[]"), port, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        raise ConfigError(
            f"The host {quoted(host)} is not known. Give --host an address such as 127.0.0.1."
        ) from None
    family, _, _, _, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    try:
        return socket.create_server(
            address, family=family, backlog=BACKLOG, dualstack_ipv6=address[0] == "::"
        )
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            problem = f"Port {port} is already in use. Stop what uses it, or choose another --port."
        elif error.errno == errno.EACCES:
            problem = f"Port {port} needs privileges. Choose a --port above 1023."
        elif error.errno == errno.EADDRNOTAVAIL:
            problem = f"{host} is not an address of this machine. Choose another --host."
        else:
            problem = f"Cannot listen on {host}, port {port}: {error.strerror}."
        raise ConfigError(problem) from None


def url_of(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def allow_many_connections() -> None:
    """The usual limit of 1,024 open files is below one GPU's batch."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = _MAX_OPEN_FILES if hard == resource.RLIM_INFINITY else min(hard, _MAX_OPEN_FILES)
    if 0 <= soft < wanted:
        with contextlib.suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))
