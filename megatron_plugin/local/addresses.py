"""The address on which a rank listens for the other nodes."""

import contextlib
import fcntl
import ipaddress
import os
import socket
from collections.abc import Sequence

_SIOCGIFADDR = 0x8915
_LOOPBACK = "127.0.0.1"
# Such a bridge has the same address on every host.
_BRIDGES = ("docker", "virbr", "br-", "cni")


def named_ip() -> str | None:
    """On the interface that gloo or NCCL is told to use. Of several, the rendezvous's is preferred."""
    interfaces = _interfaces()
    for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(","):
        if name in interfaces:
            return interfaces[name]
    if not (setting := os.environ.get("NCCL_SOCKET_IFNAME", "")):
        return None
    # NCCL reads a list of prefixes. `^` before it means all others, and `=` means whole names.
    excludes, is_exact = setting.startswith("^"), setting.removeprefix("^").startswith("=")
    names = tuple(filter(None, setting.removeprefix("^").removeprefix("=").split(",")))
    ips = [
        ip
        for name, ip in interfaces.items()
        if (name in names if is_exact else name.startswith(names)) != excludes
    ]
    outward = [ip for ip in ips if not _is_loopback(ip)]
    if not outward:
        return None if excludes else next(iter(ips), None)
    routed = routed_ip()
    return routed if routed in outward else outward[0]


def routed_ip() -> str:
    """On the interface that leads to the rendezvous. It is loopback where a host's name resolves to that."""
    return _route_to(os.environ.get("MASTER_ADDR") or socket.gethostname()) or _LOOPBACK


def reachable_ip(own: str, others: Sequence[str]) -> str:
    """`own`, unless that is loopback, where `others`, the addresses of other hosts, can't reach it."""
    outward = [ip for ip in others if not _is_loopback(ip)]
    # Hosts that all reach the rendezvous through loopback share one network stack.
    if not _is_loopback(own) or not others or (os.environ.get("MASTER_ADDR") and not outward):
        return own
    ips = [_route_to(outward[0])] if outward else []
    ips += [ip for name, ip in _interfaces().items() if not name.startswith(_BRIDGES)]
    return next((ip for ip in ips if ip and not _is_loopback(ip)), own)


def _is_loopback(ip: str) -> bool:
    return ipaddress.ip_address(ip).is_loopback


def _interfaces() -> dict[str, str]:
    """The IPv4 address of each interface that has one."""
    ips = {}
    for _, name in socket.if_nameindex():
        with contextlib.suppress(OSError), socket.socket() as any_socket:
            reply = fcntl.ioctl(any_socket, _SIOCGIFADDR, name.encode().ljust(40, b"\0"))
            ips[name] = socket.inet_ntoa(reply[20:24])
    return ips


def _route_to(host: str) -> str | None:
    with contextlib.suppress(OSError):
        family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as route:
            route.connect(address)  # sends nothing
            return route.getsockname()[0]
    return None
