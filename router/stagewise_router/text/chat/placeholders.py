"""Gets text past a chat template that would change it or drop it.

The template is given a placeholder, which is a random word. In the rendered prompt, that word gives way to the text.
"""

import secrets
from collections.abc import Callable


class Placeholders:
    """The placeholders of one prompt."""

    def __init__(self) -> None:
        self._word = secrets.token_hex()  # No client can guess it, so it is in none of the messages.
        self._edits: list[Callable[[str], str]] = []

    def for_text(self, text: str) -> str:
        """Return a placeholder for `text`. If the template puts quotes around it, those go too."""
        return self.for_edit(lambda before: before + text)

    def for_edit(self, edit: Callable[[str], str]) -> str:
        """Return a placeholder that is removed, and has `edit` change the prompt since the previous placeholder."""
        self._edits.append(edit)
        return f"{self._word}n{len(self._edits) - 1}n"

    def resolve(self, prompt: str) -> str:
        """Return a rendered prompt with its placeholders replaced."""
        if not self._edits:
            return prompt
        first, *others = prompt.split(self._word)
        parts = [first]
        for part in others:
            _, number, after = part.split("n", 2)
            before = parts.pop()
            if before.endswith('"') and after.startswith('"'):
                before, after = before[:-1], after[1:]
            parts += self._edits[int(number)](before), after
        return "".join(parts)
