"""Prints the answer of a tool loop in LiteLLM, through each API."""

import json

import litellm

litellm.telemetry = False
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}]

for model in "openai/m", "openai/responses/m", "anthropic/m":
    messages = [{"role": "user", "content": "How is the weather in Oslo?"}]
    reply = litellm.completion(model, messages, tools=TOOLS).choices[-1].message
    (call,) = reply.tool_calls
    result = {"Oslo": "19 degrees"}[json.loads(call.function.arguments)["city"]]
    messages += [reply, {"role": "tool", "tool_call_id": call.id, "content": result}]
    print(litellm.completion(model, messages, tools=TOOLS).choices[0].message.content)
