"""The tools of a Responses request, which all become the plain functions that chat templates know."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Literal, NamedTuple

from pydantic import Field, Tag

from stagewise_router.api.api_errors import ApiError
from stagewise_router.api.body import Body, Json, LeftOut, by_type
from stagewise_router.api.messages import MAX_TOOLS, Function, ToolName

CUSTOM_ARGUMENT = "input"  # A custom tool becomes a function with one argument of this name, which is a string.


class FunctionTool(Function):
    """A function that the model may call. With `strict`, its arguments always fit the schema in `parameters`."""

    type: Literal["function"] = "function"

    def as_function(self) -> Json:
        """Return the tool as the `function` of a chat request's tool."""
        return {name: getattr(self, name) for name in Function.model_fields if name in self.model_fields_set}

    def echo(self) -> Json:
        """Return the tool as a response lists it."""
        return {name: getattr(self, name) for name in FunctionTool.model_fields}


class InputFormat(Body):
    """What a custom tool's input looks like. The model is shown a grammar, but is not forced to follow it."""

    type: Literal["text", "grammar"] = "text"
    syntax: Literal["lark", "regex"] = "lark"
    definition: str = ""

    def ignored_fields(self) -> Iterator[str]:
        """Yield `definition` too, since it is not enforced."""
        yield from super().ignored_fields()
        if self.definition:
            yield "definition"


class CustomTool(Body):
    """A tool whose input is any text."""

    type: Literal["custom"]
    name: ToolName
    description: str = ""
    format: InputFormat = InputFormat()

    def as_function(self) -> Json:
        """Return the tool as the `function` of a chat request's tool."""
        description = "The tool's whole input, as raw text."
        if self.format.definition:
            description += f" It must match this {self.format.syntax} grammar:\n{self.format.definition}"
        properties = {CUSTOM_ARGUMENT: {"type": "string", "description": description}}
        schema = {"type": "object", "properties": properties, "required": [*properties], "additionalProperties": False}
        return {"name": self.name, "description": self.description, "parameters": schema}

    def echo(self) -> Json:
        """Return the tool as a response lists it."""
        grammar = {"type": "grammar", "syntax": self.format.syntax, "definition": self.format.definition}
        input_format = grammar if self.format.definition else {"type": "text"}
        return {"type": self.type, "name": self.name, "description": self.description, "format": input_format}


_Member = Annotated[
    Annotated[FunctionTool, Tag("function")] | Annotated[CustomTool, Tag("custom")] | Annotated[LeftOut, Tag("other")],
    by_type("function", "custom"),
]


class Namespace(Body):
    """A named group of tools."""

    type: Literal["namespace"]
    name: ToolName
    description: str = ""
    tools: list[_Member] = Field(max_length=MAX_TOOLS, fail_fast=True)

    def echo(self) -> Json:
        """Return the group as a response lists it."""
        return {"type": self.type, "name": self.name, "description": self.description, "tools": echoes(self.tools)}


OfferedTool = Annotated[
    Annotated[FunctionTool, Tag("function")]
    | Annotated[CustomTool, Tag("custom")]
    | Annotated[Namespace, Tag("namespace")]
    | Annotated[LeftOut, Tag("other")],
    by_type("function", "custom", "namespace"),
]


class FlatTool(NamedTuple):
    """One tool that the model may call, with what the client calls it."""

    function: Json  # Its `name` includes the namespace.
    name: str
    namespace: str
    is_custom: bool


def flat_name(namespace: str, name: str) -> str:
    """Return the name by which the model knows a tool. It has the form that agents give to the tools of MCP servers."""
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def echoes(tools: Iterable[OfferedTool]) -> list[Json]:
    """Return the tools as a response lists them, without those that were left out."""
    return [tool.echo() for tool in tools if not isinstance(tool, LeftOut)]


def flatten(tools: Iterable[OfferedTool]) -> dict[str, FlatTool]:
    """Return every function and custom tool, in or outside a namespace, by the name that the model knows."""
    by_name: dict[str, FlatTool] = {}
    for tool in tools:
        for flat in _members(tool):
            name = flat.function["name"]
            earlier = by_name.get(name, flat)
            if earlier.namespace != flat.namespace:
                raise ApiError(f"The model would know two tools as {name}. Rename one of them.", param="tools")
            by_name[name] = flat
    return by_name


def _members(tool: OfferedTool) -> Iterator[FlatTool]:
    """Yield a tool, or all those of a namespace. The first of them carries the namespace's own description."""
    namespace, about = (tool.name, tool.description) if isinstance(tool, Namespace) else ("", "")
    for member in tool.tools if isinstance(tool, Namespace) else [tool]:
        if isinstance(member, LeftOut):
            continue
        function = member.as_function() | {"name": flat_name(namespace, member.name)}
        if about:
            function["description"] = f"{member.description}\n\nAll {flat_name(namespace, '*')} tools: {about}".lstrip()
            about = ""
        yield FlatTool(function, member.name, namespace, isinstance(member, CustomTool))
