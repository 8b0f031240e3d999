"""Text rules for sentences, paragraphs and alt text."""

import re

from captiond_core.schemas.options import ALT_TEXT_CHARS

# Unconstrained, SmolVLM starts half of its captions with "In this image we can see". Forced to
# start with "A", it miscounts ("A man and a man"). So its first token is restricted to these.
ALLOWED_FIRST_WORDS = " A An Two Three Four Five Several"
_ALLOWED_FIRST_WORD_SET = frozenset(ALLOWED_FIRST_WORDS.split())

_TERMINATOR = r"([.!?])[\"'\u201d)]*"
_SENTENCE_END = re.compile(rf"(\w*){_TERMINATOR}$")
_CJK_TERMINATORS = ("\u3002", "\uff01", "\uff1f")  # no space follows these
_LOOKBEHIND_CHARS = 12
_ABBREVIATIONS = frozenset({"dr", "ft", "jr", "mr", "mrs", "ms", "mt", "no", "sr", "st", "vs"})
TRAILING_CONNECTIVE = re.compile(
    r"(\s+(a|an|and|are|as|at|by|for|from|her|his|in|is|its|of|on|or|that|the|their|to|which"
    r"|while|with)|[\s,;:(-])$"
)
_IMAGE_NOUN = r"(?:image|picture|photo|photograph)"
_MODIFIERS = r"(?:(?:black|and|white|close|up|colou?r|blurry|old|vintage|digital|aerial)[ -])*"
_IMAGE_OF_PHRASE = re.compile(
    rf"^(?:(?:this|it) is )?(?:(?:an?|the|this) )?{_MODIFIERS}{_IMAGE_NOUN} "
    r"(?:of|shows|showing|depicts|depicting|features|featuring|displays|contains) "
    rf"|^in (?:this|the) {_IMAGE_NOUN},? (?:(?:we|i|you) can see |there (?:is|are) )?"
    rf"|\b(?:an?|the) {_MODIFIERS}image of ",
    re.IGNORECASE,
)


def ends_sentence(text: str) -> bool:
    """Return whether `text` ends in a sentence terminator, ignoring trailing whitespace."""
    text = text.rstrip()
    match = _SENTENCE_END.search(text[-_LOOKBEHIND_CHARS:])
    if match is None:
        return text.endswith(_CJK_TERMINATORS)
    word, terminator = match.groups()
    is_abbreviation = word.lower() in _ABBREVIATIONS or (len(word) == 1 and word.isalpha())
    return not (terminator == "." and is_abbreviation)


def is_allowed_first_word(text: str) -> bool:
    return text.strip() in _ALLOWED_FIRST_WORD_SET


def is_punctuation(token_text: str) -> bool:
    return re.match(r" *[.,:;!?)\n]", token_text) is not None


def is_paragraph_boundary(text: str, token_text: str, is_complete: bool) -> bool:
    """Return whether `token_text` starts a paragraph. `is_complete` is `ends_sentence(text)`."""
    return is_complete and _is_line_boundary(text, token_text)


def is_sentence_boundary(text: str, token_text: str, is_complete: bool) -> bool:
    """Return whether `token_text` starts a sentence. `is_complete` is `ends_sentence(text)`."""
    if _is_line_boundary(text, token_text):
        return True
    if not is_complete:
        return False
    is_continuation = token_text.strip()[:1].islower()  # as in "a Yahoo! logo"
    return (token_text[:1].isspace() and not is_continuation) or text.endswith(_CJK_TERMINATORS)


def _is_line_boundary(text: str, token_text: str) -> bool:
    """A token such as ".\\n" is not a boundary: it is appended, and the boundary follows it."""
    prefix, newline, _ = token_text.partition("\n")
    return text.endswith("\n") or bool(newline and not prefix.strip())


def truncate_at_word(text: str, next_token_text: str) -> str:
    """Drop a trailing word that `next_token_text` would continue, then trailing connectives."""
    if next_token_text[:1].isalnum() or next_token_text[:1] in {"-", "'", "\ufffd"}:
        text = text.rpartition(" ")[0] or text
    while (stripped_text := TRAILING_CONNECTIVE.sub("", text)) not in {text, ""}:
        text = stripped_text
    return text.rstrip("\ufffd")


def truncate_at_sentence(text: str) -> str:
    """Return the longest prefix of `text` that ends a sentence, or `text` if there is none."""
    matches = re.finditer(rf"{_TERMINATOR}(?=\s|$)|[{''.join(_CJK_TERMINATORS)}]", text)
    end_offsets = (match.end() for match in matches if ends_sentence(text[: match.end()]))
    return text[: max(end_offsets, default=len(text))]


def format_alt_text(text: str) -> tuple[str, bool]:
    """Return the alt text, and whether it was truncated to `ALT_TEXT_CHARS`.

    Phrases such as "an image of" are removed, because a screen reader announces the image itself.
    """
    while (stripped_text := _IMAGE_OF_PHRASE.sub("", text)) not in {text, ""}:
        text = capitalize_first_letter(stripped_text) if text[0].isupper() else stripped_text
    text = re.sub(r"(?i)\bimage(s?) of ", r"view\1 of ", text)  # as in "an x-ray image of"
    if len(text) <= ALT_TEXT_CHARS:
        return text, False
    prefix = text[:ALT_TEXT_CHARS]
    complete_clauses = prefix.rpartition(", ")[0]
    if 2 * len(complete_clauses) > ALT_TEXT_CHARS:
        return complete_clauses, True
    return truncate_at_word(prefix, text[ALT_TEXT_CHARS:]), True


def capitalize_first_letter(text: str) -> str:
    return text[:1].upper() + text[1:]


def normalize_text(text: str) -> str:
    """Remove Markdown bold markers and unprintable characters, and collapse whitespace."""
    characters = (char if char.isprintable() else " " for char in text.replace("**", ""))
    return " ".join("".join(characters).split())
