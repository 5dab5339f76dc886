"""A request as the scheduler sees it: one sequence of tokens, and how far it has got."""

from array import array
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Protocol, Self

from stagewise_router.requests.adjustments import AdjustmentBuilder
from stagewise_router.requests.drafter import Drafter, Guess
from stagewise_router.requests.look_up import LookUp
from stagewise_router.requests.prompt_images import PromptImage
from stagewise_router.requests.remote_drafter import RemoteDrafter
from stagewise_router.requests.sampling_params import SamplingParams
from stagewise_router.requests.states import BlameState, DraftState, KvState, SchedulingState

FinishReason = Literal["stop", "length"]


class TokenConstraint(Protocol):
    """Restricts a request's next token to those that its grammar allows."""

    mask: bytes  # A bit for each token of the vocabulary, set if that token may come next.

    @property
    def error(self) -> str:
        """Why the grammar can no longer be followed, or an empty string."""

    def accept(self, token: int) -> None:
        """Move past a generated token, and update the mask."""

    def copy(self) -> Self:
        """Return an independent constraint in the same state."""

    def forced(self) -> Guess | None:
        """Return a guess at the next token, if the grammar leaves no choice about the next text."""


class ScoredToken(NamedTuple):
    """A token of the prompt, with how likely the model found it after the tokens before."""

    id: int
    logprob: float
    rank: int
    alternatives: list[tuple[int, float]]  # The likeliest tokens at its position, with their logprobs.


class ScoreTable:
    """A list of scored tokens, packed in arrays.

    As Python objects, a token with 20 alternatives takes 13 times the memory, and the garbage collector must visit it.
    """

    def __init__(self) -> None:
        self._ids = array("i")  # Each token, followed by its alternatives.
        self._logprobs = array("f")  # One for each entry of `_ids`.
        self._ranks = array("i")
        self._ends = array("q")  # Where each token's entries end.

    def __len__(self) -> int:
        """Return the number of tokens."""
        return len(self._ends)

    def __iter__(self) -> Iterator[ScoredToken]:
        """Yield the tokens in order."""
        start = 0
        for end, rank in zip(self._ends, self._ranks, strict=True):
            (token, logprob), *alternatives = zip(self._ids[start:end], self._logprobs[start:end], strict=True)
            yield ScoredToken(token, logprob, rank, alternatives)
            start = end

    def append(self, score: ScoredToken) -> None:
        ids, logprobs = zip((score.id, score.logprob), *score.alternatives, strict=True)
        self._ids.extend(ids)
        self._logprobs.extend(logprobs)
        self._ranks.append(score.rank)
        self._ends.append(len(self._ids))


@dataclass
class SharedPrompt:
    """What is worked out only once for all the choices of one prompt."""

    scores: ScoreTable = field(default_factory=ScoreTable)  # From the second token on, if they were asked for.
    hashes: list[bytes] = field(default_factory=list)  # One for each full page. `kv/hashes.py` owns them.
    hash_root: bytes | None = None  # What the chain of those hashes starts from.


class Request:
    """One generation: its prompt, its settings, and the tokens generated so far.

    Only its own methods change those. The rest of its state lies in four parts, each of which has one owner.
    """

    def __init__(
        self,
        prompt: Iterable[int],
        sampling: SamplingParams,
        cache_salt: str = "",
        grammar: TokenConstraint | None = None,
        images: Sequence[PromptImage] = (),
    ) -> None:
        # The prompt, and then what was generated. After a preemption or a lost stage, all else is rebuilt from these.
        self.tokens = array("i", prompt)
        self.prompt_tokens = len(self.tokens)
        self.images = images  # In the order of the prompt.
        self.sampling = sampling
        self.cache_salt = cache_salt
        self.grammar = grammar
        self.adjustments = AdjustmentBuilder(sampling, self.prompt_tokens) if sampling.adjusts_logits else None
        self.look_up: Drafter = LookUp()
        self.remote_drafter: RemoteDrafter | None = None  # Set once the last stage has sent guesses for it.

        self.shared = SharedPrompt()
        self.cached_tokens: int | None = None  # How many prompt tokens came from the prefix cache.
        self.finish_reason: FinishReason | None = None

        self.scheduling = SchedulingState()  # The scheduler and its batcher own this.
        self.draft = DraftState()  # The scheduler's speculation owns this.
        self.kv = KvState()  # The `kv` package owns this.
        self.blame = BlameState()  # `scheduling/blame.py` owns this.

    def __lt__(self, other: "Request") -> bool:
        """Order the requests of one key by priority and then by arrival. An urgent one thus counts as the oldest."""
        if self.sampling.priority != other.sampling.priority:
            return self.sampling.priority < other.sampling.priority
        return self.scheduling.arrival < other.scheduling.arrival

    @property
    def unscheduled_tokens(self) -> int:
        """How many of its tokens have not yet been put into a step. Guesses in flight can make it negative."""
        return len(self.tokens) - self.scheduling.scheduled

    @property
    def token_limit(self) -> int:
        """The most tokens that it can have, prompt and output together."""
        return self.prompt_tokens + self.sampling.max_tokens

    @property
    def reusable_tokens(self) -> int:
        """How many leading tokens may come from the prefix cache, which are those whose logits nobody needs."""
        if self.sampling.prompt_logprobs is not None and self.blame.furthest < self.prompt_tokens - 1:
            return self.blame.furthest  # The rest of the prompt has yet to be scored.
        return len(self.tokens) - 1  # The last token's logits give the next token.

    def sibling(self, seed: int) -> "Request":
        """Return another choice for the same prompt. It shares this one's hashes, and leaves the scoring to it."""
        sampling = replace(self.sampling, seed=seed, prompt_logprobs=None)
        other = Request(self.tokens[: self.prompt_tokens], sampling, self.cache_salt, images=self.images)
        other.shared = self.shared
        return other

    def resume(self, seed: int, output: Iterable[int], finish_reason: FinishReason | None) -> None:
        """Take over from another router's request, which had this seed and had generated this much."""
        self.sampling = replace(self.sampling, seed=seed)
        self.tokens.extend(output)
        self.finish_reason = finish_reason

    def score_prompt(self, alternatives: int) -> None:
        """Make this request score its prompt, with this many alternatives for each token."""
        self.sampling = replace(self.sampling, prompt_logprobs=alternatives)

    def shorten(self, limit: int) -> None:
        """Lower `max_tokens` if need be, so that prompt and output together have at most `limit` tokens."""
        self.sampling = replace(self.sampling, max_tokens=min(self.sampling.max_tokens, limit - self.prompt_tokens))

    def append(self, token: int) -> None:
        """Add a generated token, and set `finish_reason` if it is the last."""
        self.tokens.append(token)
        if token in self.sampling.stop_token_ids:
            self.finish_reason = "stop"
        elif len(self.tokens) - self.prompt_tokens >= self.sampling.max_tokens:
            self.finish_reason = "length"
        elif self.grammar:
            self.grammar.accept(token)

    def record_score(self, position: int, score: ScoredToken) -> None:
        """Keep the score of the token after `position`. A prompt that is recomputed keeps the scores that it had."""
        if position == len(self.shared.scores):
            self.shared.scores.append(score)

    def record_cache_hit(self, tokens: int) -> None:
        """Note how many tokens came from the prefix cache, each time that the request is admitted."""
        if self.cached_tokens is None:
            self.cached_tokens = min(tokens, self.prompt_tokens - 1)  # A resumed one may find its output too.
        elif len(self.tokens) == self.prompt_tokens:  # A hit that was lost before the first token saved nothing.
            self.cached_tokens = min(self.cached_tokens, tokens)


class Chunk(NamedTuple):
    """One request's share of a step: the tokens at positions `start` to `end - 1`, including any draft."""

    request: Request
    start: int
    end: int
    samples: int  # A token is sampled after each of this many last positions. It is 0 in the middle of a prompt.
