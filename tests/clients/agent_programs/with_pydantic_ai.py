"""Prints the answer of a tool loop in pydantic-ai, through each API, whole and then streamed."""

import asyncio

from pydantic_ai import Agent


def weather(city: str) -> str:
    """Look up the weather."""
    return {"Oslo": "19 degrees"}[city]


async def main():
    for model in "openai:m", "openai-chat:m", "anthropic:m":
        agent = Agent(model, tools=[weather])
        print((await agent.run("How is the weather in Oslo?")).output)
        async with agent.run_stream("How is the weather in Oslo?") as streamed:
            print(await streamed.get_output())


asyncio.run(main())
