"""How each model family writes a conversation, its reasoning and its tool calls.

- A renderer (`conversation.Renderer`) turns a conversation into a prompt, usually through a Jinja chat template.
  `template_traits` finds out at start-up what the template can show, and `message_fitting` makes up for the rest.
- A chat format (`chat_format.ChatFormat`) knows the markers in one family's replies. It parses a reply, and writes the
  grammar that forces one. Its reasoning parser separates the reasoning, and its tool parser finds the tool calls.
- A reply parser (`reply_parser.ReplyParser`) runs a chat format's parsers over one reply as it arrives.

`detection` chooses a model's renderer and chat format.
"""
