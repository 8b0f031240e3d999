"""The options of a caption request, shared by the API, the client and the command line."""

from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator, model_validator

from captiond_core.ids import hash_text

MAX_LABEL_CHARS = 1024
MAX_CONTEXT_CHARS = 1000
MAX_PROMPT_CHARS = 1000
MAX_TOKENS = 512
MAX_BEAMS = 8
ALT_TEXT_CHARS = 125

_TASK_FIELDS = {"style", "prompt", "language"}


class Options(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    model: str | None = Field(
        default=None,
        max_length=MAX_LABEL_CHARS,
        description="A name from `GET /v1/models`; the service's default model if omitted.",
    )
    style: Literal["caption", "alt-text", "detailed"] = Field(
        default="caption",
        description='A sentence; at most 125 characters with no "image of"; or a paragraph.',
    )
    prompt: str | None = Field(
        default=None,
        max_length=MAX_PROMPT_CHARS,
        description="A question about the image, or an instruction.",
    )
    context: str | None = Field(
        default=None,
        max_length=MAX_CONTEXT_CHARS,
        description="A product's name or a page's title, as context for the caption.",
    )
    language: str | None = Field(
        default=None,
        max_length=40,
        pattern=r"^[\w ()-]+$",
        description="A language name or code, such as German or de, for multilingual models.",
    )
    detail: Literal["low", "high"] = Field(
        default="low", description="`high` encodes the image as tiles, to read small text."
    )
    effort: Literal["normal", "high"] = Field(
        default="normal", description="`high` generates several captions and reranks them."
    )
    max_tokens: int | None = Field(
        default=None,
        ge=4,
        le=MAX_TOKENS,
        description="48; 128 with a prompt; 256 if detailed. Longer output is marked `truncated`.",
    )
    beams: int | None = Field(
        default=None, ge=1, le=MAX_BEAMS, description="1 is greedy search; more is beam search."
    )
    length_penalty: float | None = Field(
        default=None,
        ge=0,
        le=3,
        description="In beam search, a higher value favors longer captions.",
    )
    repetition_penalty: float = Field(
        default=1, ge=1, le=3, description="Above 1, already generated tokens are less likely."
    )
    no_repeat_ngram: int | None = Field(
        default=None,
        ge=0,
        le=32,
        description="Bans repeated n-grams of this size: 3 in a caption, else 8. 0 disables it.",
    )
    candidates: int | None = Field(
        default=None,
        ge=1,
        le=MAX_BEAMS,
        description="Also return this many ranked candidates, with scores.",
    )
    trace: bool = Field(
        default=False, description="Also return each token with its probability and alternatives."
    )

    @field_validator("prompt", "context", "language", mode="before")
    @classmethod
    def _convert_blank_to_none(cls, text: Any) -> Any:
        return (text.strip() or None) if isinstance(text, str) else text

    @field_validator("style", "detail", "effort", mode="before")
    @classmethod
    def _normalize_spelling(cls, value: Any) -> Any:
        return value.lower().replace("_", "-") if isinstance(value, str) else value

    @model_validator(mode="before")
    @classmethod
    def _drop_null_fields(cls, fields: Any) -> Any:
        if not isinstance(fields, dict):
            return fields
        return {
            name: value
            for name, value in fields.items()
            if value is not None or name not in cls.model_fields
        }

    @property
    def is_one_sentence(self) -> bool:
        return self.style != "detailed" and self.prompt is None

    @property
    def token_limit(self) -> int:
        if self.max_tokens:
            return self.max_tokens
        if self.style == "detailed":
            return 256
        return 128 if self.prompt else 48

    @property
    def foreign_language(self) -> str | None:
        """`language`, or None for English, which every model supports."""
        language_tag = (self.language or "en").lower().replace("_", "-").replace(" ", "-")
        return None if language_tag.partition("-")[0] in {"en", "eng", "english"} else self.language

    def apply_overrides(self, overrides: "Options | None") -> "Options":
        if overrides is None:
            return self
        return self.model_copy(update=overrides.model_dump(exclude_unset=True))

    def get_prompt_digest(self) -> str:
        """Return a digest of the task and context. It scopes an image's corrections."""
        task_json = self._to_canonical_json(include={*_TASK_FIELDS, "context"})
        return "" if task_json == "{}" else hash_text(task_json).hex()

    def get_task_key(self) -> str:
        """Return the options that define the requested text. A correction applies to one task."""
        return self._to_canonical_json(include=_TASK_FIELDS)

    def get_cache_key(self) -> str:
        """Return the options that, with the image and the model, determine the caption."""
        return self._to_canonical_json(exclude={"model"})

    def _to_canonical_json(self, **dump_options: Any) -> str:
        """Serialize the options so that equivalent options produce the same string."""
        canonical_options = self
        if self.language:
            canonical_options = self.model_copy(update={"language": self.foreign_language})
        return canonical_options.model_dump_json(exclude_defaults=True, **dump_options)
