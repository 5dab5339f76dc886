"""The messages and tools of a chat request. Each `for_template` returns one as chat templates expect it."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, field_validator, model_validator

from stagewise_router.api.body import UNCOPIED, Body, Echoed, Json, ModelBody, json_object

MAX_TOOLS = 512  # This bounds the time that goes into a request's prompt and grammar.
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


class Message(Echoed):
    """One message of a conversation. Its `content` is a string or a list of text parts."""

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

    @field_validator("content", mode="before", json_schema_input_type=str | list[Json] | None)
    @classmethod
    def _join_parts(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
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
        'images and other media are not supported; send only text parts, as in {"type": "text", "text": "..."}'
    )


class ChatFields(ModelBody):
    """The fields that make up a chat prompt, which /v1/chat/completions and /tokenize share."""

    unsupported = frozenset(["chat_template", "documents"])

    messages: list[Message] = Field(min_length=1, fail_fast=True)
    tools: list[Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    chat_template_kwargs: Annotated[Json, UNCOPIED] = Field(default={})
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @model_validator(mode="after")
    def _check_prompt_ending(self) -> Self:
        asks_for_new_message = self.add_generation_prompt and "add_generation_prompt" in self.model_fields_set
        if self.continue_final_message and asks_for_new_message:
            raise ValueError("continue_final_message needs add_generation_prompt to be false")
        return self
