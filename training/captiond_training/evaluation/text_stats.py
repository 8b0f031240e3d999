"""Word tokenization for scoring, and caption statistics that need no references."""

import re
import unicodedata
from collections.abc import Sequence

# Thai, kana and Han are written without spaces, so one character counts as a word.
_UNSPACED_SCRIPTS = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"
_COMBINING_MARKS = "\u0300-\u036f\u0900-\u0963\u0981-\u0dff"  # \w does not match vowel signs
_WORD = re.compile(rf"[{_UNSPACED_SCRIPTS}]|(?:[^\W_{_UNSPACED_SCRIPTS}]|[{_COMBINING_MARKS}])+")


def split_words(text: str) -> list[str]:
    return _WORD.findall(unicodedata.normalize("NFKC", text).lower())


def is_repetitive(words: Sequence[str]) -> bool:
    """Return whether two adjacent words are equal, or over 10% of the trigrams are duplicates."""
    trigrams = _extract_ngrams(words, 3)
    has_adjacent_repeat = any(word == next_word for word, next_word in _extract_ngrams(words, 2))
    return has_adjacent_repeat or len(set(trigrams)) < 0.9 * len(trigrams)


def compute_distinct_ratio(captions: Sequence[Sequence[str]], ngram_size: int) -> float:
    """Return distinct-n: unique n-grams divided by all n-grams, over tokenized `captions`."""
    ngrams = [ngram for words in captions for ngram in _extract_ngrams(words, ngram_size)]
    return len(set(ngrams)) / max(1, len(ngrams))


def _extract_ngrams(words: Sequence[str], ngram_size: int) -> list[tuple[str, ...]]:
    return [
        tuple(words[index : index + ngram_size]) for index in range(len(words) - ngram_size + 1)
    ]
