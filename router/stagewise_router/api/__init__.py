"""The HTTP APIs, and the router's gRPC service, which shares their code.

A request to generate passes through these modules in turn:

1. `intake` admits it, and `http_input` receives its body. Steps 2 to 5 run on a thread.
2. `json_limits` counts the body's values, and `body` parses it into one of the `schemas`.
3. A request to another API, which `responses/`, `anthropic/` or `grpc_input` reads, becomes a chat request.
4. `prompts` turns the body into token ids within a `token_budget`, and `reply_grammar` writes any grammar.
5. `generation` makes one scheduler request for each choice, with the options from `sampling_options`.
6. `choice` turns each choice's tokens into one stream of events: text, reasoning and tool calls.
7. A `reply` sends those. `choices_reply` uses `serializers`, and `parts_reply` a writer of `parts` for its API.
8. If the request came from a gateway, `relay/` frames the reply, and journals it so that another router can resume it.
"""
