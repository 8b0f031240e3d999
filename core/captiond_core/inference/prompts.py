"""Instructions for instruction-tuned models."""

from captiond_core.schemas.options import Options

# Whitespace matters: without the final newline, SmolVLM's caption score drops by 10%.
CAPTION_PROMPT = "\nProvide a one-sentence caption for the provided image.\n"
_DETAILED_PROMPT = "Describe this image in detail."


def build_instruction(options: Options, *, language: str | None = None) -> str:
    """Return the instruction. It contains user input, so do not parse special tokens in it."""
    context = options.context and " ".join(options.context.split())
    if options.is_one_sentence:
        instruction = CAPTION_PROMPT
        if context:
            instruction += f'The caption must mention "{context}".\n'
    else:
        instruction = options.prompt or _DETAILED_PROMPT
        if options.prompt and options.style == "detailed":
            instruction += "\nAnswer in detail."
        if context:
            instruction = f'The image is titled "{context}".\n{instruction}'
    return f"{instruction.rstrip()}\nAnswer in {language}." if language else instruction
