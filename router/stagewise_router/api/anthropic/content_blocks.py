"""The blocks that a message of the Messages API is made of, and the tools that some of them describe."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, Tag, field_validator

from stagewise_router.api.body import UNCOPIED, Body, Json, LeftOut, by_type
from stagewise_router.api.messages import ToolName


class ClientTool(Body):
    """A tool that the model may call. With `defer_loading`, the model hears of it only where a block refers to it."""

    type: Literal["custom"] = "custom"
    name: ToolName
    description: str = ""
    input_schema: Annotated[Json, UNCOPIED]
    strict: bool = False
    defer_loading: bool = False

    def as_function(self) -> Json:
        """Return the tool as the `function` of a chat request's tool."""
        function = {"name": self.name, "description": self.description, "parameters": self.input_schema}
        return function | {"strict": True} if self.strict else function


AnyTool = Annotated[Annotated[ClientTool, Tag("custom")] | Annotated[LeftOut, Tag("other")], by_type("custom")]


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def text_or_list(block: Any) -> BeforeValidator:
    """Let a list of such blocks be given as a string, which stands for one block of text."""
    return BeforeValidator(_as_blocks, json_schema_input_type=str | list[block])


class TextBlock(Body):
    """Text."""

    type: Literal["text"] = "text"
    text: str


TextBlocks = Annotated[list[TextBlock], Field(fail_fast=True), text_or_list(TextBlock)]


class ImageSource(Body):
    """An image, as its bytes in base64 or as a URL."""

    type: Literal["base64", "url"]
    media_type: str = ""
    data: str = ""
    url: str = ""


class ImageBlock(Body):
    """An image."""

    type: Literal["image"]
    source: ImageSource


class DocumentSource(Body):
    """A document's text: in `data` if the type is `text`, or else in `content`."""

    type: Literal["text", "content"]
    media_type: str = ""
    data: str = ""
    content: TextBlocks = Field(default=[])

    @field_validator("type", mode="before")
    @classmethod
    def _refuse_files(cls, kind: Any) -> Any:
        if kind in ("base64", "url", "file"):
            raise ValueError("PDFs and other files are not supported; send the document's text")
        return kind


class DocumentBlock(Body):
    """A document of plain text."""

    type: Literal["document"]
    source: DocumentSource
    title: str = ""
    context: str = ""


class SearchResultBlock(Body):
    """A passage that the client has found, and where it is from."""

    type: Literal["search_result"]
    source: str
    title: str = ""
    content: TextBlocks


class ToolReferenceBlock(Body):
    """Names a deferred tool, which the model may call from here on."""

    type: Literal["tool_reference"]
    tool_name: str


_MATERIAL_TAGS = "text", "image", "document", "search_result", "tool_reference"
_Material = (
    Annotated[TextBlock, Tag("text")]
    | Annotated[ImageBlock, Tag("image")]
    | Annotated[DocumentBlock, Tag("document")]
    | Annotated[SearchResultBlock, Tag("search_result")]
    | Annotated[ToolReferenceBlock, Tag("tool_reference")]
    | Annotated[LeftOut, Tag("other")]
)
_ResultBlock = Annotated[_Material, by_type(*_MATERIAL_TAGS)]


class ToolResultBlock(Body):
    """What a call returned."""

    type: Literal["tool_result"]
    tool_use_id: str
    content: Annotated[list[_ResultBlock], Field(fail_fast=True), text_or_list(_ResultBlock)] = Field(default=[])
    is_error: bool = False


class ThinkingBlock(Body):
    """The reasoning of an earlier reply. If it was not displayed, the signature holds it."""

    type: Literal["thinking"]
    thinking: str = ""
    signature: str = ""


class ToolUseBlock(Body):
    """An earlier call."""

    type: Literal["tool_use"]
    id: str
    name: str
    input: Annotated[Json, UNCOPIED] = Field(default={})


class ChangedTool(Body):
    """A tool that is added or removed: by its `name`, or with its whole `definition`."""

    type: str
    name: str = ""
    definition: AnyTool | None = None


class ToolChangeBlock(Body):
    """Adds or removes a tool, in a system message partway through the conversation."""

    type: Literal["tool_addition", "tool_removal"]
    tool: ChangedTool


AnyBlock = Annotated[
    _Material
    | Annotated[ToolResultBlock, Tag("tool_result")]
    | Annotated[ThinkingBlock, Tag("thinking")]
    | Annotated[ToolUseBlock, Tag("tool_use")]
    | Annotated[ToolChangeBlock, Tag("tool_addition")]
    | Annotated[ToolChangeBlock, Tag("tool_removal")],
    by_type(*_MATERIAL_TAGS, "tool_result", "thinking", "tool_use", "tool_addition", "tool_removal"),
]
