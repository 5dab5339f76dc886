"""The messages and tools of a chat request. Each `for_template` returns one as chat templates expect it."""

import itertools
import secrets
from collections.abc import Callable
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from stagewise_router.api.body import UNCOPIED, Body, Echoed, Json, ModelBody, json_object

MAX_TOOLS = 512  # This bounds the time that goes into a request's prompt and grammar.
# The name under which `x-stagewise-ignored` reports that images were left out of a chat request's tool results.
TOOL_IMAGE_FIELD = "messages.content.image_url"
_NOTE_FOR_IMAGE = "[An image was left out here, since this model cannot see images.]"
ToolName = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]


class Function(Body):
    """A function that the model may call. With `strict`, its arguments always fit the schema in `parameters`."""

    name: ToolName
    description: str = ""
    parameters: Annotated[Json | None, UNCOPIED] = None
    strict: bool = False

    def arguments_schema(self) -> Json:
        """Return the JSON schema of the arguments. A function without `parameters` takes no arguments."""
        if self.parameters is None:
            return {"type": "object", "additionalProperties": False}
        return {"type": "object"} | self.parameters


class Tool(Body):
    """An entry of `tools`."""

    is_listed: ClassVar[bool] = True  # Whether the prompt's list of tools has it.

    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> Json:
        """Return the tool with only the fields that the client gave."""
        given = self.function.model_dump(include=set(Function.model_fields), exclude_unset=True)
        return {"type": self.type, "function": given}


class UnlistedTool(Tool):
    """A tool that a message describes, partway through a conversation. Listing it would change the cached prefix."""

    is_listed = False


class FunctionName(Body):
    """The name of one of the request's tools."""

    name: str


class NamedChoice(Body):
    """A `tool_choice` that forces a call of one particular tool."""

    type: Literal["function"] = "function"
    function: FunctionName


class CalledFunction(Echoed):
    """The name and the arguments of an earlier tool call."""

    name: str
    arguments: Annotated[str | Json, UNCOPIED] = ""

    def for_template(self) -> Json:
        """Return the call with its arguments as a dict. They stay text if they are not a valid JSON object."""
        arguments = self.arguments
        if isinstance(arguments, str):
            parsed = json_object(arguments.strip() or "{}")
            if parsed is not None:
                arguments = parsed
        return {"name": self.name, "arguments": arguments}


class ToolCall(Echoed):
    """A tool call in an earlier message of the assistant's."""

    id: str = ""
    function: CalledFunction


class ContentWithImages(str):
    """The text of a message that has images. Each stands in it as a mark, which is a random word."""

    urls: dict[str, str]  # By mark, in the order of the text.
    _parts: list[Any]

    @classmethod
    def of_parts(cls, parts: list[Any]) -> Self:
        """Join a list of parts. A line break parts two texts, and nothing parts a text from an image."""
        pieces = []
        urls: dict[str, str] = {}
        for are_images, run in itertools.groupby(parts, _is_image):
            if are_images:
                marked = {secrets.token_hex(16): _url_of_part(part) for part in run}
                pieces += list(marked)
                urls |= marked
            else:
                pieces.append("\n".join(map(_text_of_part, run)))
        content = cls("".join(pieces))
        content.urls = urls
        content._parts = parts
        return content

    def with_notes_for_images(self) -> str:
        """Return the text with a line in the place of each image, which says that it was left out."""
        return "\n".join(_NOTE_FOR_IMAGE if _is_image(part) else _text_of_part(part) for part in self._parts)


class Message(Echoed):
    """One message of a conversation. Its `content` is a string or a list of parts, which are texts and images."""

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = Field(default=[], fail_fast=True)

    @model_validator(mode="before")
    @classmethod
    def _functions_as_tools(cls, fields: Any) -> Any:
        """Translate OpenAI's older form of a call or of its result. It has no ids, so the name stands for one."""
        if not isinstance(fields, dict):
            return fields
        if fields.get("role") == "function":
            return fields | {"role": "tool", "tool_call_id": f"call_{fields.get('name')}"}
        if isinstance(function := fields.get("function_call"), dict) and not fields.get("tool_calls"):
            call = {"id": f"call_{function.get('name')}", "function": function}
            return fields | {"function_call": None, "tool_calls": [call]}
        return fields

    @field_validator("content", mode="wrap", json_schema_input_type=str | list[Json] | None)
    @classmethod
    def _join_parts(cls, content: Any, validate: Callable[[Any], str]) -> str:
        if not isinstance(content, list):
            return validate(content)
        if any(map(_is_image, content)):
            return ContentWithImages.of_parts(content)
        return "\n".join(_text_of_part(part) for part in content)

    def for_template(self) -> Json:
        """Return the message without its empty optional fields, because templates test whether a key is present."""
        calls = [
            {"id": each.id, "type": "function", "function": each.function.for_template()} for each in self.tool_calls
        ]
        reasoning = self.reasoning or self.reasoning_content
        optional = {"reasoning": reasoning, "reasoning_content": reasoning, "tool_calls": calls}
        present = {key: value for key, value in ((self.model_extra or {}) | optional).items() if value}
        return present | {"role": self.role, "content": self.content}


def _text_of_part(part: Any) -> str:
    """Return the text of a content part, which keeps it under the name of its type."""
    if isinstance(part, dict) and part.get("type") in ("text", "refusal"):
        text = part.get(part["type"])
        if isinstance(text, str):
            return text
    raise ValueError(
        'a part must be {"type": "text", "text": "..."} or {"type": "image_url", "image_url": {"url": "..."}}; '
        "audio, video and files are not supported"
    )


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") == "image_url"


def _url_of_part(part: Json) -> str:
    """Return the URL of an image. Some clients give it without an object around it."""
    image = part.get("image_url")
    url = image.get("url") if isinstance(image, dict) else image
    if not isinstance(url, str) or not url:
        raise ValueError("an image needs a URL, such as a data URL; ids of files are not supported")
    return url


class ChatFields(ModelBody):
    """The fields that make up a chat prompt, which /v1/chat/completions and /tokenize share."""

    unsupported = frozenset(["chat_template", "documents"])

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    chat_template_kwargs: Annotated[Json, UNCOPIED] = Field(default={})
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    _lacks_tool_images: bool = False

    @property
    def lacks_tool_images(self) -> bool:
        """Whether `leave_out_tool_images` has found any."""
        return self._lacks_tool_images

    def leave_out_tool_images(self) -> None:
        """Replace each image in a tool's result with a note."""
        for message in self.messages:
            if message.role == "tool" and isinstance(message.content, ContentWithImages):
                message.content = message.content.with_notes_for_images()
                self._lacks_tool_images = True

    def image_urls(self) -> dict[str, str]:
        """Return the URL of each image in the messages, by its mark."""
        contents = (each.content for each in self.messages if isinstance(each.content, ContentWithImages))
        return {mark: url for content in contents for mark, url in content.urls.items()}

    @model_validator(mode="after")
    def _check_prompt_ending(self) -> Self:
        asks_for_new_message = self.add_generation_prompt and "add_generation_prompt" in self.model_fields_set
        if self.continue_final_message and asks_for_new_message:
            raise ValueError("continue_final_message needs add_generation_prompt to be false")
        return self
