"""The life of a router, and what it says about itself."""

import asyncio
import gc
import secrets
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from stagewise_proto import VERSION
from stagewise_proto.channels import Address
from stagewise_proto.groups import kind_name
from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router import startup
from stagewise_router.engine import Engine, Unavailable
from stagewise_router.metrics import Metrics
from stagewise_router.ring import Ring
from stagewise_router.settings import RouterSettings
from stagewise_router.stages import Stage
from stagewise_router.tokenizer import Tokenizer


@dataclass(frozen=True)
class Serving:
    engine: Engine
    tokenizer: Tokenizer


class Router:
    def __init__(
        self,
        settings: RouterSettings,
        source: pb.ModelSource,
        text_folder: pb.ModelSource,
        addresses: Sequence[Address],
    ) -> None:
        self.settings = settings
        self.metrics = Metrics(len(addresses))
        self._source, self._text_folder = source, text_folder
        self._stages = [Stage(rank, address) for rank, address in enumerate(addresses)]
        self._serving: Serving | None = None

    async def start(self) -> Engine:
        plan = await startup.plan(self.settings, self._source, self._stages)
        tokenizer = await asyncio.to_thread(Tokenizer, self._text_folder)
        pipeline = await startup.load(self.settings, self._stages, plan)
        ring = Ring(self._stages, epoch=secrets.randbits(62) + 1)  # Random, so that no two routers share one.
        await ring.open()
        self._serving = Serving(Engine(pipeline, ring, self.metrics), tokenizer)
        gc.freeze()  # Or a full collection walks all of transformers between two tokens.
        return self._serving.engine

    async def close(self) -> None:
        if self._serving:
            self._serving.engine.stop("The server is shutting down.")
        for stage in self._stages:
            await stage.channel.close()

    def serving(self) -> Serving:
        """Raises Unavailable, naming the stage at fault, unless the whole ring can serve."""
        if self._serving is None:
            states = "; ".join(f"{stage} is {stage.activity}" for stage in self._stages)
            raise Unavailable(f"The server is starting: {states}. Try again when /health answers 200.")
        if self._serving.engine.fault:
            raise Unavailable(self._serving.engine.fault)
        return self._serving

    def status(self) -> dict[str, Any]:
        status = {
            "state": "starting",
            "version": VERSION,
            "model": self.settings.model_name,
            "stages": [stage.status() for stage in self._stages],
        }
        if self._serving is None:
            return status
        engine = self._serving.engine
        pipeline, scheduler = engine.pipeline, engine.scheduler
        return status | {
            "state": "failed" if engine.fault else "serving",
            "error": engine.fault,
            "dtype": pipeline.dtype,
            "max_model_len": pipeline.max_model_len,
            "requests": {"running": len(scheduler.running), "waiting": scheduler.waiting},
            "steps_in_flight": len(scheduler.in_flight),
            "preemptions": scheduler.preemptions,
            "page_size": pipeline.page_size,
            "cache_groups": [
                {
                    "kind": kind_name(group.rule),
                    "span": group.rule.span or None,
                    "pages": group.pool.size,
                    "free": len(group.pool.free),
                    "cached": len(group.pool.cached),
                    "held": group.pool.size - group.pool.available,
                }
                for group in scheduler.cache.groups
            ],
        }
