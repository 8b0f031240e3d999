"""The caption options, as flags."""

from typing import Any

from captiond.commands.flags import create_flag_decorator, define_flag, validate_flags

# Duplicates the fields of `Options`, because importing it would load Pydantic for every --help.
CAPTION_FLAGS = {
    "style": define_flag(
        str, "Caption", "A sentence, alt text or a paragraph.", metavar="caption|alt-text|detailed"
    ),
    "prompt": define_flag(str, "Caption", "A question about each image, or an instruction."),
    "context": define_flag(str, "Caption", "A name or title to use as context for every caption."),
    "language": define_flag(str, "Caption", "Such as German or de, if the model supports it."),
    "detail": define_flag(str, "Caption", "high tiles the image to read text.", metavar="low|high"),
    "effort": define_flag(
        str, "Caption", "high reranks several candidates.", metavar="normal|high"
    ),
    "max_tokens": define_flag(
        int, "Caption", "Maximum length.", show_default="48; more for a prompt or a paragraph"
    ),
    "beams": define_flag(int, "Search", "1 is greedy search; 2 to 8 is beam search."),
    "length_penalty": define_flag(float, "Search", "Higher favors longer beams.", show_default="1"),
    "repetition_penalty": define_flag(
        float, "Search", "Values above 1 penalize repeated tokens.", show_default="1"
    ),
    "no_repeat_ngram": define_flag(int, "Search", "Ban repeated n-grams of this size; 0 disables."),
    "candidates": define_flag(int, "Search", "Also return this many ranked, scored candidates."),
    "trace": define_flag(
        bool, "Search", "Also return each token's probability and alternatives.", "--trace"
    ),
}


def _build_options(flag_values: dict[str, Any]) -> object:
    from captiond_core.schemas.options import Options

    return validate_flags(Options, flag_values)


add_caption_flags = create_flag_decorator(
    CAPTION_FLAGS, parameter_name="options", convert=_build_options
)
