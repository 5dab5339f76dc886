"""OpenAI's Responses API, as a translation of chat completions.

`responses_body`, `input_items` and `response_tools` describe a request, and turn it into a chat request.
`response_writer` makes the events of the reply. `response_store` keeps finished responses, for later requests to
continue, and `response_routes` joins these parts.
"""
