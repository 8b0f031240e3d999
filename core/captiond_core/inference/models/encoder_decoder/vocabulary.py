"""Word-level, lowercase tokenization, shared by training and inference."""

from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

_SPECIAL_TOKENS = ("<pad>", "<start>", "<end>", "<unknown>")
PAD_TOKEN_ID, START_TOKEN_ID, END_TOKEN_ID, UNKNOWN_TOKEN_ID = range(len(_SPECIAL_TOKENS))

_UNSPACED_SCRIPTS = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}"  # tokenized by character
_LETTERS = rf"[\p{{L}}\p{{M}}\p{{N}}&&[^{_UNSPACED_SCRIPTS}]]+"
_WORD = rf"[{_UNSPACED_SCRIPTS}]|{_LETTERS}(?:['\-]{_LETTERS}|(?<=\d)[.,]\d+)*"


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        token_ids = tokenizer.get_vocab()
        self.words: list[str] = sorted(token_ids, key=token_ids.__getitem__)
        unspaced_matcher = pre_tokenizers.Split(
            Regex(f"[{_UNSPACED_SCRIPTS}]"), "removed", invert=True
        )
        self._token_texts = [
            word if unspaced_matcher.pre_tokenize_str(word) else f" {word}" for word in self.words
        ]

    @classmethod
    def from_captions(
        cls, captions: Iterable[str], *, min_count: int, max_size: int
    ) -> "Vocabulary":
        base_tokenizer = _build_tokenizer(_SPECIAL_TOKENS)
        word_counts = Counter(
            word
            for caption in captions
            for word, _ in base_tokenizer.pre_tokenizer.pre_tokenize_str(
                base_tokenizer.normalizer.normalize_str(caption)
            )
        )
        frequent_words = sorted(
            (word for word in word_counts if word_counts[word] >= min_count),
            key=lambda word: (-word_counts[word], word),
        )
        return cls(_build_tokenizer([*_SPECIAL_TOKENS, *frequent_words[:max_size]]))

    @classmethod
    def load(cls, path: Path) -> "Vocabulary":
        return cls(Tokenizer.from_str(path.read_text("utf-8")))

    def save(self, path: Path) -> None:
        path.write_text(self._tokenizer.to_str(), "utf-8")

    def tokenize(self, caption: str) -> list[int]:
        return list(self._tokenizer.encode(caption).ids)

    def detokenize(self, token_ids: Sequence[int]) -> str:
        return "".join([self._token_texts[token_id] for token_id in token_ids])


def _build_tokenizer(words: Sequence[str]) -> Tokenizer:
    tokenizer = Tokenizer(
        models.WordLevel(
            {word: token_id for token_id, word in enumerate(words)},
            _SPECIAL_TOKENS[UNKNOWN_TOKEN_ID],
        )
    )
    tokenizer.normalizer = normalizers.Sequence(
        [normalizers.NFKC(), normalizers.Replace("\u2019", "'"), normalizers.Lowercase()]
    )
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(_WORD), "removed", invert=True)
    return tokenizer
