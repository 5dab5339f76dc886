"""Kimi K2, and the text model of K2.5 and its successors. Both are DeepSeek-V3 with other sizes."""

from typing import ClassVar, Literal

from pydantic import Field

from stagewise_stage.models.deepseek import DeepseekConfig


class KimiK2Config(DeepseekConfig):
    """The config of Kimi K2."""


class KimiK25Config(KimiK2Config):
    """The config of the text model inside the multimodal Kimi K2.5."""

    prefix: ClassVar[str] = "language_model."

    # transformers would build a text model of any type. If `text_config` names none, this is the outer type.
    text_type: Literal["kimi_k2", "deepseek_v3", "kimi_k25"] = Field(validation_alias="model_type")
