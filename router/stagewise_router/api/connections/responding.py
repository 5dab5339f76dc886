"""What both a router and a gateway need to send a response bit by bit."""

import asyncio
from collections.abc import Coroutine
from typing import Any

from starlette.types import Message, Receive

KEEP_ALIVE = b": keep-alive\n\n"  # A comment, sent because proxies and clients give up on a silent connection.


def more_body(data: bytes) -> Message:
    """Return the ASGI message that sends some of a response's body, and leaves the response open."""
    return {"type": "http.response.body", "body": data, "more_body": True}


async def until_disconnect(receive: Receive, answer: Coroutine[Any, Any, None]) -> None:
    """Run `answer`, and watch for a disconnect meanwhile. Whichever ends first cancels the other."""
    async with asyncio.TaskGroup() as tasks:
        answering = tasks.create_task(answer)
        watching = tasks.create_task(_wait_for_disconnect(receive))
        answering.add_done_callback(lambda _: watching.cancel())
        watching.add_done_callback(lambda _: answering.cancel())


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
