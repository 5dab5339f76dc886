"""`stagewise doctor`: checks every host and link of a cluster, and says how to mend each fault."""

import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from rich.console import Console
from rich.text import Text

from stagewise._client import printable
from stagewise_proto import PROTOCOL_REVISION, VERSION
from stagewise_proto.channels import Address
from stagewise_proto.credentials import Credentials
from stagewise_proto.errors import gib
from stagewise_proto.limits import working_bytes
from stagewise_proto.links import LinkError, dial
from stagewise_proto.v1 import stage_pb2 as pb

_MARKS = {"ok": "green", "WARN": "yellow", "FAIL": "red", "skip": "dim"}
_SLOW_BITS_PER_SECOND, _SLOW_ROUND_TRIP_SECONDS = 500e6, 0.01


class Doctor:
    def __init__(self, stages: Sequence[Address], spares: Sequence[Address], credentials: Credentials) -> None:
        self._stages, self._spares, self._credentials = stages, spares, credentials
        self._sound: dict[Address, pb.StageInfo] = {}
        self._console, self._faults = Console(highlight=False, soft_wrap=True), 0

    def examine(self) -> bool:
        """Whether a router could form this ring."""
        members = [*self._stages, *self._spares]
        with ThreadPoolExecutor(len(members)) as pool:  # Hosts that are down take seconds each.
            answers = list(pool.map(self._ask, members))
        has_gpus = any(isinstance(each, pb.StageInfo) and each.device.accelerator for each in answers)
        for rank, (address, answer) in enumerate(zip(members, answers, strict=True)):
            self._console.print(Text(f"{f'stage {rank}' if rank < len(self._stages) else 'spare'} ({address})", "bold"))
            if isinstance(answer, LinkError):
                self._say("FAIL", str(answer))
            else:
                self._check_host(address, answer, has_gpus)

        self._console.print(Text("links", "bold"))
        ring = [(None, self._stages[0]), *itertools.pairwise(self._stages)]
        # A spare may take any place.
        standby = [pair for spare in self._spares for each in self._stages for pair in ((each, spare), (spare, each))]
        for source, target in ring + standby:
            self._check_link(source, target)
        self._console.print(f"Faults found: {self._faults}." if self._faults else "No fault found.")
        return not self._faults

    def _ask(self, address: Address) -> pb.StageInfo | LinkError:
        try:
            with dial(address, self._credentials) as dialled:
                return dialled.info
        except LinkError as error:
            return error

    def _check_host(self, address: Address, info: pb.StageInfo, has_gpus: bool) -> None:
        self._say(
            "ok", "reachable, and the token is accepted" if self._credentials.token else "reachable, with no token"
        )
        if (info.version, info.protocol_revision) != (VERSION, PROTOCOL_REVISION):
            theirs, ours = (
                f"{info.version} (protocol {info.protocol_revision})",
                f"{VERSION} (protocol {PROTOCOL_REVISION})",
            )
            return self._say(
                "FAIL", f"it runs version {theirs}, and this is {ours}. Install one version on every host."
            )
        if twin := next((other for other, own in self._sound.items() if own.stage_id == info.stage_id), None):
            return self._say("FAIL", f"it is the same process as {twin}. List each stage once.")
        self._sound[address], device = info, info.device
        self._say("ok", f"version {info.version}")
        described = f"{device.name} ({device.description})"
        if has_gpus and not device.accelerator:
            remedy = "Check nvidia-smi there, and that torch is a CUDA build."
            self._say("WARN", f"{described}, while other stages have a GPU. {remedy}")
        else:
            self._say("ok", described)
        memory = f"{gib(device.free_bytes)} free of {gib(device.total_bytes)}"
        usable = device.free_bytes + device.held_bytes
        if usable < working_bytes(device.accelerator):
            self._say("FAIL", f"{memory}, too little for any layer. Stop whatever else uses this device.")
        elif device.accelerator and usable < device.total_bytes / 2:
            self._say("WARN", f"{memory}. Something else uses this GPU: see nvidia-smi there.")
        else:
            self._say("ok", memory + f", with {gib(device.held_bytes)} held by the stage" * bool(device.held_bytes))
        return None

    def _check_link(self, source: Address | None, target: Address) -> None:
        name = f"{source or 'here'} -> {target}"
        if not {source or target, target} <= self._sound.keys():
            return self._say("skip", f"{name}: mend the host first.")
        expected = self._sound[target]
        try:
            with dial(source or target, self._credentials) as dialled:
                link = (
                    dialled.measure_onward(expected.advertised_address or str(target)) if source else dialled.measure()
                )
        except LinkError as error:
            return self._say(
                "FAIL", f"{name}: {'both ends answer from here, but the first says: ' * bool(source)}{error}"
            )
        if link.stage_id != expected.stage_id:
            remedy = f"Start {target} with --advertise HOST:PORT."
            return self._say("FAIL", f"{name}: from there, that address leads to some other stage. {remedy}")
        bits = 8 * link.bytes_per_second
        figures = f"{name}: {1000 * link.round_trip_seconds:.2f} ms round trip, {bits / 1e6:,.0f} Mbit/s"
        if source and bits < _SLOW_BITS_PER_SECOND:  # Only token ids travel to the first stage.
            return self._say(
                "WARN", f"{figures}. Prompts will be slow: check the cable and the port's speed (ethtool)."
            )
        if link.round_trip_seconds > _SLOW_ROUND_TRIP_SECONDS:
            return self._say("WARN", f"{figures}. Every token pays half of that: put the hosts on one wired network.")
        return self._say("ok", figures)

    def _say(self, mark: str, finding: str) -> None:
        self._faults += mark == "FAIL"
        self._console.print(Text.assemble("  ", (f"{mark:<6}", _MARKS[mark]), printable(finding)))
