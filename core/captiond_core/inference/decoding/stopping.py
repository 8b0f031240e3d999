"""Criteria that end a sequence before its token limit."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

Detokenize = Callable[[Sequence[int]], str]


@dataclass(frozen=True)
class StoppingCriteria:
    """Stop at an EOS token. The optional predicates add rules about the text so far."""

    eos_token_ids: frozenset[int]
    is_too_short: Callable[[str], bool] | None = None  # forbids stopping
    is_complete: Callable[[str], bool] | None = None  # whether the text is a complete output
    # (text, next token's text, result of `is_complete`) -> whether to stop before that token
    is_boundary: Callable[[str, str, bool], bool] | None = None

    def can_stop(self, text: str) -> bool:
        return bool(text.strip()) and not (self.is_too_short and self.is_too_short(text))

    def is_stop_token(
        self, text: str, is_complete: bool, detokenize: Detokenize, token_id: int
    ) -> bool:
        """Return whether `token_id` ends the sequence instead of being appended to `text`."""
        if token_id in self.eos_token_ids:
            return True
        if self.is_boundary is None or not text.strip():
            return False
        return self.is_boundary(text, detokenize([token_id]), is_complete)
