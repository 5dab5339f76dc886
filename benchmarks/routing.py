"""The router by itself: its throughput over stages that answer at once, and its time to schedule a step."""

import argparse
import asyncio
import multiprocessing
import os
import queue
import random
import statistics
import time
from array import array
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import uvloop

from stagewise_proto import framing
from stagewise_proto.channels import SERVER_OPTIONS, Address, favour_latency
from stagewise_proto.checksums import LinkChecksums
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.engine import wire
from stagewise_router.kv.cache import Cache
from stagewise_router.kv.hashes import PrefixHasher
from stagewise_router.requests.request import Request
from stagewise_router.requests.sampling_params import SamplingParams
from stagewise_router.scheduling.scheduler import Scheduler
from stagewise_router.scheduling.step import SchedulerLimits
from stagewise_stage.rpc.stage_service import StageService, StageSettings
from workloads import PLAIN, SMOL_360M, Command, CompletionsClient, Workloads

_STREAMS, _OUTPUT, _STAGES = 256, 512, 2


class InstantStage(StageService):
    """Starts up as a real stage does. Then the first hands each step to the last, which answers with random tokens."""

    def __init__(self, steps: "queue.SimpleQueue[pb.Step]") -> None:
        super().__init__(StageSettings(Address("127.0.0.1", 0), "cpu", threads=1))
        self._steps = steps

    def Forward(self, request_iterator: Iterator[bytes], context: grpc.ServicerContext) -> pb.ForwardReply:
        for message in request_iterator:
            self._steps.put(framing.parse(message).step)
        return pb.ForwardReply()

    def Open(self, request: pb.OpenRequest, context: grpc.ServicerContext) -> Iterator[bytes]:
        checksums = LinkChecksums(request.checksums_on_events)
        yield checksums.seal([pb.Event(ready=pb.Ready()).SerializeToString()])
        while request.next_address:
            time.sleep(1)
        for step in iter(self._steps.get, None):
            samples, timings = len(step.sampling.rows) // 4, [pb.Timing(received_at=time.perf_counter())] * _STAGES
            ids = array("i", random.choices(range(1000, 40000), k=samples)).tobytes()
            result = pb.Result(token_ids=ids, logprobs=bytes(4 * samples), timings=timings)
            result.epoch, result.number = step.epoch, step.number
            yield checksums.seal([pb.Event(result=result).SerializeToString()])


def _run_stages(ports: "multiprocessing.SimpleQueue[int]") -> None:
    favour_latency()
    steps = queue.SimpleQueue[pb.Step]()
    servers = [grpc.server(ThreadPoolExecutor(8), options=SERVER_OPTIONS) for _ in range(_STAGES)]
    for server in servers:
        InstantStage(steps).add_to(server)
        ports.put(server.add_insecure_port("127.0.0.1:0"))
        server.start()
    servers[0].wait_for_termination()


def throughput(runs: int) -> None:
    """The router has one core. The stages and the clients have another."""
    router_core, other_core, *_ = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {other_core})
    spawn = multiprocessing.get_context("spawn")
    spawn.Process(target=_run_stages, args=[ports := spawn.SimpleQueue()], daemon=True).start()
    stages = ",".join(f"127.0.0.1:{ports.get()}" for _ in range(_STAGES))
    flags = "--load-format", "dummy", *PLAIN, "--max-model-len", 1024, "--kv-cache-tokens", 180_000
    os.sched_setaffinity(0, {router_core})
    with Command("router", SMOL_360M, "--stage", stages, "--port", 0, *flags) as router:
        os.sched_setaffinity(0, {other_core})
        engine, workloads, process = (
            CompletionsClient(router.serves_on()),
            Workloads(20000),
            psutil.Process(router.process.pid),
        )

        async def run() -> tuple[float, float, float]:
            prompts, used, start = workloads.prompts(_STREAMS, 128), sum(process.cpu_times()), time.perf_counter()
            streams = await asyncio.gather(*(engine.stream(prompt, _OUTPUT) for prompt in prompts))
            seconds, used = time.perf_counter() - start, sum(process.cpu_times()) - used
            return _STREAMS * _OUTPUT / seconds, sum(map(len, streams)) / seconds, used / seconds

        medians = map(statistics.median, zip(*(uvloop.run(run()) for _ in range(runs)), strict=True))
        print("{:,.0f} tokens/s in {:,.0f} chunks/s, with the router's core {:.0%} busy\n".format(*medians))


def step_seconds(waiting: int, context: int, running: int = 64, steps: int = 400) -> float:
    """To complete a decode step, and to schedule and encode the next."""
    limits, groups = SchedulerLimits(4, 4, 2048, running), [pb.CacheGroup(kind=pb.CacheGroup.KIND_FULL)]
    cache = Cache(groups, [running * (context + 2048) // 16], PrefixHasher([], 16), limits.tokens_in_flight)
    scheduler, times = Scheduler(limits, cache), list[float]()
    for index in range(running + waiting):
        scheduler.add(Request([index] * context, SamplingParams(2000)))
    while len(times) < steps:
        start = time.perf_counter()
        while step := scheduler.schedule():
            wire.encode(step, cache)
        scheduler.observe(oldest := scheduler.in_flight[0], 0.01, 0.04)
        scheduler.complete([0] * len(oldest.chunks))
        times.append(time.perf_counter() - start)
        if len(scheduler.running) < running or not all(request.scheduling.decoding for request in scheduler.running):
            times.clear()
    return statistics.fmean(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    throughput(args.runs)
    print("| Waiting | Context | Microseconds a step |\n|---|---|---|")
    for waiting, context in (1000, 2000), (10_000, 2000), (1000, 20_000):
        seconds = statistics.median(step_seconds(waiting, context) for _ in range(args.runs))
        print(f"| {waiting:,} | {context:,} | {1e6 * seconds:.0f} |", flush=True)


if __name__ == "__main__":
    main()
