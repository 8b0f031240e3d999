"""The caption options that a model supports."""

from collections.abc import Collection
from dataclasses import dataclass
from enum import StrEnum
from typing import Literal, Self

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.schemas.options import Options

# The decoding loop implements these, so every model supports them.
_DECODING_ENTRIES = (
    *("style=caption", "style=alt-text", "max_tokens", "effort", "beams", "length_penalty"),
    *("repetition_penalty", "no_repeat_ngram", "candidates", "trace"),
)
_DEFAULT_BEAM_SEARCH_ENTRY = "beams by default"


class Capability(StrEnum):
    """An option that only some models support. Its value is its entry in `GET /v1/models`."""

    DETAILED_STYLE = "style=detailed"
    PROMPT = "prompt"
    CONTEXT = "context"
    LANGUAGE = "language"
    HIGH_DETAIL = "detail=high"


# The option's name and the reason to report when a model lacks the capability.
_UNSUPPORTED_REASONS = {
    Capability.DETAILED_STYLE: ("style", "does not support 'detailed'"),
    Capability.PROMPT: ("prompt", "does not support a prompt"),
    Capability.CONTEXT: ("context", "does not support a context"),
    Capability.LANGUAGE: ("language", "supports only English"),
    Capability.HIGH_DETAIL: ("detail", "does not support 'high'"),
}


@dataclass(frozen=True)
class ModelCapabilities:
    supported: frozenset[Capability] = frozenset()
    defaults_to_beam_search: bool = False

    @classmethod
    def from_entries(cls, entries: Collection[str]) -> Self:
        capabilities = frozenset(capability for capability in Capability if capability in entries)
        return cls(capabilities, defaults_to_beam_search=_DEFAULT_BEAM_SEARCH_ENTRY in entries)

    def to_entries(self) -> list[str]:
        """Return the list that `workers.capabilities` stores and `GET /v1/models` shows."""
        entries = list(_DECODING_ENTRIES)
        entries += [capability.value for capability in Capability if capability in self.supported]
        if self.defaults_to_beam_search:
            entries.append(_DEFAULT_BEAM_SEARCH_ENTRY)
        return entries

    def validate_options(self, options: Options, *, model: str) -> None:
        """Raise `unsupported_option` if `options` requires a capability that `model` lacks."""
        for capability in get_required_capabilities(options):
            if capability not in self.supported:
                option_name, reason = _UNSUPPORTED_REASONS[capability]
                raise CaptiondError(
                    ErrorCode.UNSUPPORTED_OPTION,
                    f"The model {model} {reason}.",
                    field=f"options.{option_name}",
                )

    def get_decode_strategy(self, options: Options) -> Literal["greedy", "beam"]:
        is_beam_default = options.beams is None and self.defaults_to_beam_search
        beam_count = max(options.beams or 1, options.candidates or 1)
        return "beam" if is_beam_default or options.effort == "high" or beam_count > 1 else "greedy"


BASE_CAPABILITIES = ModelCapabilities()
INSTRUCT_CAPABILITIES = ModelCapabilities(
    frozenset({Capability.DETAILED_STYLE, Capability.PROMPT, Capability.CONTEXT})
)
SMOLVLM_CAPABILITIES = ModelCapabilities(INSTRUCT_CAPABILITIES.supported | {Capability.HIGH_DETAIL})


def get_required_capabilities(options: Options) -> tuple[Capability, ...]:
    required_flags = {
        Capability.DETAILED_STYLE: options.style == "detailed",
        Capability.PROMPT: options.prompt is not None,
        Capability.CONTEXT: options.context is not None,
        Capability.LANGUAGE: options.foreign_language is not None,
        Capability.HIGH_DETAIL: options.detail == "high",
    }
    return tuple(capability for capability in required_flags if required_flags[capability])
