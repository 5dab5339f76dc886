"""Anthropic's Messages API, as a translation of chat completions.

`anthropic_body` and `content_blocks` describe a request, and `anthropic_chat` turns it into a chat request.
`message_writer` makes the events of the reply, `anthropic_errors` its errors, and `anthropic_routes` joins these parts.
"""
