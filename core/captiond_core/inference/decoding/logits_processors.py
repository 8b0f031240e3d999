"""Penalties and bans on a sequence's next token. They apply to the runner's top-k tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

ScoredToken = tuple[float, float, int]  # score after penalties, the model's logprob, token id

_DEFAULT_NGRAM_SIZE = 3


class LogitsProcessor:
    """`history` is the token ids generated so far, and `text` is their text."""

    def rescore_tokens(
        self, history: tuple[int, ...], tokens: list[ScoredToken]
    ) -> list[ScoredToken]:
        """Return `tokens` with updated scores, in descending order of score."""
        return tokens

    def get_banned_tokens(
        self, history: tuple[int, ...], text: str, token_ids: Sequence[int]
    ) -> set[int]:
        """Return the tokens that must not be appended. Bans do not apply to stop tokens."""
        return set()


@dataclass(frozen=True)
class RepetitionPenaltyProcessor(LogitsProcessor):
    penalty: float

    def rescore_tokens(
        self, history: tuple[int, ...], tokens: list[ScoredToken]
    ) -> list[ScoredToken]:
        previous_ids = set(history)
        rescored_tokens = [
            (score * self.penalty if token_id in previous_ids else score, logprob, token_id)
            for score, logprob, token_id in tokens
        ]
        return sorted(rescored_tokens, key=lambda token: -token[0])


@dataclass(frozen=True)
class NoRepeatProcessor(LogitsProcessor):
    ngram_size: int | None  # see `get_banned_tokens`
    is_exempt: Callable[[int], bool] | None = None

    def get_banned_tokens(
        self, history: tuple[int, ...], text: str, token_ids: Sequence[int]
    ) -> set[int]:
        banned_ids = get_banned_tokens(history, self.ngram_size)
        if self.is_exempt is None:
            return banned_ids
        return {token_id for token_id in banned_ids if not self.is_exempt(token_id)}


@dataclass(frozen=True)
class SuppressTokensProcessor(LogitsProcessor):
    """Bans the tokens that satisfy `is_suppressed` while the text satisfies `is_active`."""

    is_active: Callable[[str], bool]
    is_suppressed: Callable[[int], bool]

    def get_banned_tokens(
        self, history: tuple[int, ...], text: str, token_ids: Sequence[int]
    ) -> set[int]:
        return set(filter(self.is_suppressed, token_ids)) if self.is_active(text) else set()


def get_banned_tokens(history: tuple[int, ...], ngram_size: int | None) -> set[int]:
    """Return the tokens that would repeat an n-gram of `history`.

    `ngram_size=0` bans nothing. None bans repeated trigrams and adjacent repeats.
    """
    if ngram_size is None:
        banned_ids = _get_banned_ngram_tokens(history, _DEFAULT_NGRAM_SIZE)
        return banned_ids | _get_adjacent_repeat_tokens(history)
    return _get_banned_ngram_tokens(history, ngram_size) if ngram_size else set()


def _get_banned_ngram_tokens(history: tuple[int, ...], ngram_size: int) -> set[int]:
    suffix = history[len(history) - ngram_size + 1 :]
    return {
        history[end_index]
        for end_index in range(ngram_size - 1, len(history))
        if history[end_index - ngram_size + 1 : end_index] == suffix
    }


def _get_adjacent_repeat_tokens(history: tuple[int, ...]) -> set[int]:
    """Return the tokens that would complete "a a" or "a b a b"."""
    is_alternating = len(history) >= 3 and history[-1] == history[-3]
    return set(history[-2:] if is_alternating else history[-1:])
