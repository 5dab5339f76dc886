"""Messages and tools, as clients send them and as chat templates want them."""

from typing import Annotated, Any, Literal, Self

from pydantic import ConfigDict, Field, field_validator, model_validator

from stagewise_router.api.body import Body, Json, ModelBody, json_object

_Name = Annotated[str, Field(pattern=r"^[\w.:/-]{1,128}$")]


class Function(Body):
    name: _Name
    description: str = ""
    parameters: Json | None = None
    strict: bool = False

    def arguments_schema(self) -> Json:
        """A function without parameters takes none."""
        return {"type": "object"} | ({"additionalProperties": False} if self.parameters is None else self.parameters)


class Tool(Body):
    type: Literal["function"] = "function"
    function: Function

    def for_template(self) -> Json:
        return {"type": self.type, "function": self.function.model_dump(exclude_unset=True)}


class FunctionName(Body):
    name: str


class NamedChoice(Body):
    type: Literal["function"] = "function"
    function: FunctionName


class Echoed(Body):
    """Clients send replies back as they got them, with fields of their own."""

    model_config = ConfigDict(extra="allow")


class CalledFunction(Echoed):
    name: str
    arguments: str | Json = ""

    def for_template(self) -> Json:
        given = json_object(self.arguments.strip() or "{}") if isinstance(self.arguments, str) else self.arguments
        return {"name": self.name, "arguments": self.arguments if given is None else given}


class ToolCall(Echoed):
    id: str = ""
    function: CalledFunction


class Message(Echoed):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    reasoning_content: str = ""
    tool_calls: list[ToolCall] = Field(default=[])

    @field_validator("content", mode="before", json_schema_input_type=str | list[Json] | None)
    @classmethod
    def _text(cls, content: Any) -> Any:
        if not isinstance(content, list):
            return content
        texts = [
            part.get(part["type"]) if isinstance(part, dict) and part.get("type") in ("text", "refusal") else None
            for part in content
        ]
        if not all(isinstance(text, str) for text in texts):
            raise ValueError(
                'images and other media are not supported; send only text parts, as in {"type": "text", "text": "..."}'
            )
        return "\n".join(map(str, texts))

    def for_template(self) -> Json:
        """Templates test whether a key is there, so what is empty must go."""
        calls = [
            {"id": each.id, "type": "function", "function": each.function.for_template()} for each in self.tool_calls
        ]
        reasoning = self.reasoning or self.reasoning_content
        optional = {"reasoning": reasoning, "reasoning_content": reasoning, "tool_calls": calls}
        present = {key: value for key, value in ((self.model_extra or {}) | optional).items() if value}
        return present | {"role": self.role, "content": self.content}


class ChatFields(ModelBody):
    messages: list[Message] = Field(min_length=1)
    tools: list[Tool] = Field([], max_length=512)
    chat_template_kwargs: Json = Field(default={})
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    @model_validator(mode="after")
    def _one_way_to_go_on(self) -> Self:
        if (
            self.continue_final_message
            and self.add_generation_prompt
            and "add_generation_prompt" in self.model_fields_set
        ):
            raise ValueError("continue_final_message needs add_generation_prompt to be false")
        return self
