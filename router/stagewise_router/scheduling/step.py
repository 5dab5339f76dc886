"""A step, which is one microbatch on its way round the ring, and the limits that steps keep to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

from stagewise_proto.v1 import stage_pb2 as pb
from stagewise_router.requests.request import Chunk, Request
from stagewise_router.scheduling.cost_model import Work


class DrafterKind(Enum):
    """What the last stage can draft with. The values are those of /status."""

    DRAFT_MODEL = "draft model"
    PREDICTION_LAYER = "prediction layer"


@dataclass(frozen=True)
class SchedulerLimits:
    """The shape of the ring, and the most that the scheduler may put into it."""

    stages: int
    lanes: int  # How many stages can compute at once. Two that share a GPU, or the same cores, make one lane.
    tokens: int  # The most tokens in one step.
    sequences: int  # The most requests that run at once. It is no more than `tokens`.
    draft_tokens: int = 0  # The most guesses in one window of a request.
    drafter: DrafterKind | None = None
    image_tokens: int = 0  # The most embeddings of images that the first stage keeps. It is 0 without a vision tower.

    @property
    def tokens_in_flight(self) -> int:
        """The most tokens in all steps together: a full step for each stage, and one on its way."""
        return (self.stages + 1) * self.tokens


class StepContent(Enum):
    """What a step holds. The cost model remembers each kind's times apart."""

    DECODES = auto()
    DRAFTS = auto()
    PROMPTS = auto()


@dataclass(frozen=True)
class Step:
    """The chunks that go round the ring together."""

    epoch: int
    number: int
    chunks: list[Chunk]  # Those of decoding requests come first.
    decodes: int  # How many of the chunks those are.
    work: Work
    guess_requests: Mapping[Request, pb.GuessRequest] = field(default_factory=dict)  # For the last stage's drafter.
    is_ahead: bool = False  # Whether it holds only a window of guesses that continues one still in flight.

    @property
    def prompt_tokens(self) -> int:
        return sum(chunk.end - chunk.start for chunk in self.chunks[self.decodes :])

    @property
    def waiting_streams(self) -> int:
        """How many streams can have no token until it is back. A window that was sent ahead made none wait a trip."""
        return 0 if self.is_ahead else len([chunk for chunk in self.chunks if chunk.samples])

    @property
    def content(self) -> StepContent:
        if len(self.chunks) > self.decodes:
            return StepContent.PROMPTS
        return StepContent.DRAFTS if self.work.ragged else StepContent.DECODES
