"""Prints the answer of a tool loop in openai-agents, whole and then streamed."""

import asyncio

from agents import Agent, Runner, function_tool


@function_tool
def weather(city: str) -> str:
    """Look up the weather."""
    return {"Oslo": "19 degrees"}[city]


async def main():
    agent = Agent(name="assistant", model="m", tools=[weather])
    print((await Runner.run(agent, "How is the weather in Oslo?")).final_output)
    streamed = Runner.run_streamed(agent, "How is the weather in Oslo?")
    async for _ in streamed.stream_events():
        pass
    print(streamed.final_output)


asyncio.run(main())
