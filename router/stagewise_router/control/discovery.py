"""Finds the stages behind DNS names that have several addresses, such as a Kubernetes headless service's."""

import re
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from stagewise_proto.channels import Address, is_ip
from stagewise_proto.credentials import Credentials
from stagewise_proto.links import LinkError, dial

_SURVEY_THREADS = 16  # A host that is down takes seconds to give up on, so names are tried side by side.
_PADDED_DIGITS = 20  # More than any number in a host's name has.


class Directory:
    """Turns the entries of --stage or --spare into the addresses of single stages. Its methods block."""

    def __init__(self, entries: Sequence[Address], credentials: Credentials) -> None:
        self.entries = entries
        self._credentials = credentials
        # For each entry that names several stages, the host to dial for each of its IP addresses.
        self._pools: dict[Address, dict[str, str]] = {}
        self._singles: dict[Address, set[str]] = {}  # For each other name, the IP addresses that it last had.
        # For each name that was one stage and has become several, the address that this stage now goes by.
        self.renamed: dict[Address, Address] = {}

    @property
    def can_change(self) -> bool:
        """Whether some entry is a name, so that DNS may add or remove a stage."""
        return not all(is_ip(entry.host) for entry in self.entries)

    def survey(self) -> list[Address]:
        """Find out which entries name several stages, and return all stages. A name that does not resolve is one."""
        names = [entry for entry in self.entries if entry not in self._pools and not is_ip(entry.host)]
        with ThreadPoolExecutor(_SURVEY_THREADS) as threads:
            for name, names_several in zip(names, threads.map(self._names_several, names), strict=True):
                if names_several:
                    self._make_pool(name)
        return self.stages()

    def stages(self) -> list[Address]:
        """Ask DNS again about the entries that name several stages, and return all stages in order."""
        for entry, known in self._pools.items():
            if ips := resolve(entry.host):  # With no answer we keep what we knew, since DNS itself may be down.
                self._pools[entry] = {ip: known.get(ip) or _own_name(ip) for ip in ips}
        addresses = []
        for entry in self.entries:
            if entry in self._pools:
                hosts = sorted(self._pools[entry].values(), key=_natural_order)
                addresses += [Address(host, entry.port) for host in hosts]
            else:
                addresses.append(entry)
        return addresses

    def _make_pool(self, entry: Address) -> None:
        self._pools[entry] = {}
        if ips := self._singles.pop(entry, None) or resolve(entry.host):
            ip = min(ips)
            host = self._pools[entry][ip] = _own_name(ip)
            self.renamed[entry] = Address(host, entry.port)

    def _names_several(self, entry: Address) -> bool:
        """Say whether a name stands for several stages. A host with two network cards has two addresses, but is one."""
        ips = resolve(entry.host)
        if len(ips) > 1 and ips != self._singles.get(entry) and self._are_several(ips, entry.port):
            return True
        if ips:
            self._singles[entry] = ips
        return False

    def _are_several(self, ips: set[str], port: int) -> bool:
        first, *others = (Address(ip, port) for ip in ips)
        stage_id = self._stage_id(first)
        return not stage_id or any(self._stage_id(other) != stage_id for other in others)

    def _stage_id(self, address: Address) -> str | None:
        try:
            with dial(address, self._credentials) as dialled:
                return dialled.info.stage_id
        except LinkError:
            return None


def resolve(host: str) -> set[str]:
    """Return a name's IPv4 addresses, or else its IPv6 ones. Taking both would count each host twice."""
    try:
        answers = socket.getaddrinfo(host, None, type=socket.SOCK_STREAM)
    except (OSError, UnicodeError):
        return set()
    ips = {str(socket_address[0]) for *_, socket_address in answers}
    return {ip for ip in ips if ":" not in ip} or ips


def _own_name(ip: str) -> str:
    """Return a name that stands for this address alone, or else the address.

    A name outlives a change of address, and a TLS certificate can carry it.
    """
    try:
        name, _, _ = socket.gethostbyaddr(ip)
    except OSError:
        return ip
    return name if resolve(name) == {ip} else ip


def _natural_order(host: str) -> list[str]:
    """Return a sorting key by which stage-2 comes before stage-10."""
    return [part.zfill(_PADDED_DIGITS) if part.isdecimal() else part for part in re.split(r"(\d+)", host)]
