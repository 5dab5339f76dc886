"""Finds stop strings in text that is still arriving."""

from collections.abc import Sequence


class StopStrings:
    """Ends a reply at its first stop string, and holds back text that may turn out to begin one."""

    def __init__(self, stops: Sequence[str], inclusive: bool = False) -> None:
        self.matched: str | None = None  # The stop string that has ended the reply.
        self.inclusive = inclusive  # Whether the stop string itself is part of the reply.
        self._stops = stops
        self._held = ""
        # Where in the held text each stop string may begin. No search goes back before that, so each character is
        # looked at about once, however long the stop strings are.
        self._starts = [0] * len(stops)

    @property
    def stopped(self) -> bool:
        """Whether a stop string has been found."""
        return self.matched is not None

    def push(self, text: str, final: bool = False) -> str:
        """Add text, and return the part that is safe to send. `final` says that no more will come."""
        if not self._stops:
            return text
        text = self._held + text
        searches = list(zip(self._stops, self._starts, strict=True))
        matches = [
            (start + len(stop), start) for stop, earliest in searches if (start := text.find(stop, earliest)) >= 0
        ]
        if matches:
            # The match that ends first wins, so that the result does not depend on how the text was cut.
            end, start = min(matches)
            self.matched = text[start:end]
            self._held = ""
            return text[:end] if self.inclusive else text[:start]
        starts = [len(text) if final else partial_match(text, stop, earliest) for stop, earliest in searches]
        safe = min(starts)
        self._starts = [start - safe for start in starts]
        self._held = text[safe:]
        return text[:safe]


def partial_match(text: str, stop: str, earliest: int = 0) -> int:
    """Return the first index from `earliest` on at which an incomplete `stop` ends `text`, or else `len(text)`."""
    start = text.find(stop[0], max(earliest, len(text) - len(stop) + 1))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return start if start >= 0 else len(text)
