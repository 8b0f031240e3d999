"""Translates a request's options into beam searches, and their hypotheses into a caption."""

from dataclasses import replace

from captiond_core.inference import postprocess
from captiond_core.inference.decoding.beam_search import BeamSearch, Hypothesis
from captiond_core.inference.decoding.logits_processors import (
    LogitsProcessor,
    NoRepeatProcessor,
    RepetitionPenaltyProcessor,
    SuppressTokensProcessor,
)
from captiond_core.inference.decoding.rerank import rerank_by_consensus
from captiond_core.inference.decoding.stopping import StoppingCriteria
from captiond_core.inference.runner import ModelInput, ModelRunner, RunnerInfo
from captiond_core.schemas.items import Candidate, Caption, CaptionDetails
from captiond_core.schemas.options import Options

# For `effort: high`. An alternate prompt improves captions more than further beams do.
_HIGH_EFFORT_BEAMS = 6
_ALTERNATE_PROMPT_BEAMS = 4
_PARAGRAPH_NGRAM_SIZE = 8  # a paragraph may legitimately repeat a short phrase


def get_beam_counts(info: RunnerInfo, options: Options) -> list[int]:
    """Return `num_beams` for the main prompt and, if it is used, for the alternate prompt."""
    is_high_effort = options.effort == "high"
    default_beam_count = _HIGH_EFFORT_BEAMS if is_high_effort else info.beams
    beam_counts = [max(options.beams or default_beam_count, options.candidates or 1)]
    if is_high_effort and info.supports_alternate_prompt and options.is_one_sentence:
        beam_counts.append(_ALTERNATE_PROMPT_BEAMS)
    return beam_counts


class CaptionTask:
    """The searches for one request. `searches[i]` continues the prompt of `inputs[i]`."""

    def __init__(self, runner: ModelRunner, model_input: ModelInput) -> None:
        self._runner = runner
        self._options = model_input.options
        self.searches = list(map(self._create_search, get_beam_counts(runner.info, self._options)))
        self.inputs = [model_input]
        if len(self.searches) > 1:
            self.inputs.append(model_input._replace(uses_alternate_prompt=True))

    @property
    def is_finished(self) -> bool:
        return not (self.searches[0].beams or self.searches[-1].beams)  # at most 2 searches

    def abort_searches(self) -> None:
        for search in self.searches:
            search.beams = []

    def get_partial_text(self) -> str:
        """Return the partial text of greedy search, or "" for beam search, which revises text."""
        if sum(search.num_beams for search in self.searches) > 1:
            return ""
        # An incomplete multi-byte character decodes to U+FFFD until a later token completes it.
        return self.searches[0].beams[0].text.lstrip().rstrip("\ufffd")

    def build_caption(self) -> Caption:
        options = self._options
        hypotheses = [
            self._format_hypothesis(hypothesis, model_input)
            for search, model_input in zip(self.searches, self.inputs, strict=True)
            for hypothesis in search.hypotheses
        ]
        if options.effort == "high":
            hypotheses = rerank_by_consensus(hypotheses)
        hypotheses_by_text: dict[str, Hypothesis] = {}
        for hypothesis in sorted(hypotheses, key=lambda hypothesis: -hypothesis.score):
            hypotheses_by_text.setdefault(hypothesis.text.lower().rstrip("."), hypothesis)
        ranked_hypotheses = list(hypotheses_by_text.values())
        top_hypothesis = ranked_hypotheses[0]
        caption = Caption(
            text=top_hypothesis.text,
            confidence=top_hypothesis.confidence,
            truncated=top_hypothesis.truncated,
        )
        if options.candidates or options.trace:
            candidates = list(map(_to_candidate, ranked_hypotheses[: options.candidates]))
            caption.details = CaptionDetails(
                candidates=candidates if options.candidates else None,
                trace=list(top_hypothesis.trace) if options.trace else None,
            )
        return caption

    def _create_search(self, num_beams: int) -> BeamSearch:
        length_penalty = self._options.length_penalty
        if length_penalty is None:
            length_penalty = self._runner.info.length_penalty
        return BeamSearch(
            num_beams=num_beams,
            max_tokens=self._runner.info.get_token_limit(self._options),
            length_penalty=length_penalty,
            processors=self._build_logits_processors(),
            stopping=self._build_stopping_criteria(),
            detokenize=self._runner.detokenize,
            records_trace=self._options.trace,
        )

    def _build_logits_processors(self) -> list[LogitsProcessor]:
        options = self._options
        info = self._runner.info
        processors: list[LogitsProcessor] = []
        if options.repetition_penalty > 1:
            processors.append(RepetitionPenaltyProcessor(options.repetition_penalty))
        if options.no_repeat_ngram is not None:
            processors.append(NoRepeatProcessor(options.no_repeat_ngram))
        else:
            ngram_size = info.no_repeat_ngram if options.is_one_sentence else _PARAGRAPH_NGRAM_SIZE
            # Exempt digit tokens, so that a number such as "1000000" is not banned as a repeat.
            processors.append(NoRepeatProcessor(ngram_size, is_exempt=self._is_digit_token))
        if options.is_one_sentence and not info.stops_on_eos:
            # A chat model may treat its first token "A" as a multiple-choice answer, and emit "A."
            processors.append(
                SuppressTokensProcessor(
                    postprocess.is_allowed_first_word, self._is_punctuation_token
                )
            )
        return processors

    def _build_stopping_criteria(self) -> StoppingCriteria:
        eos_token_ids = self._runner.info.eos_token_ids
        if self._options.prompt is not None:
            return StoppingCriteria(eos_token_ids, is_complete=postprocess.ends_sentence)
        if not self._options.is_one_sentence:
            return StoppingCriteria(
                eos_token_ids,
                is_complete=postprocess.ends_sentence,
                is_boundary=postprocess.is_paragraph_boundary,
            )
        if self._runner.info.stops_on_eos:
            return StoppingCriteria(eos_token_ids)
        return StoppingCriteria(
            eos_token_ids,
            is_too_short=postprocess.is_allowed_first_word,
            is_complete=postprocess.ends_sentence,
            is_boundary=postprocess.is_sentence_boundary,
        )

    def _is_digit_token(self, token_id: int) -> bool:
        return self._runner.detokenize([token_id]).isdigit()

    def _is_punctuation_token(self, token_id: int) -> bool:
        return postprocess.is_punctuation(self._runner.detokenize([token_id]))

    def _format_hypothesis(self, hypothesis: Hypothesis, model_input: ModelInput) -> Hypothesis:
        text = hypothesis.text
        is_truncated = hypothesis.truncated
        if is_truncated:
            text = postprocess.truncate_at_word(text, hypothesis.next_token_text)
            if not self._options.is_one_sentence:
                text = postprocess.truncate_at_sentence(text)
        text = postprocess.normalize_text(text)
        needs_punctuation = self._runner.info.needs_punctuation
        if model_input.uses_alternate_prompt or needs_punctuation:
            text = postprocess.capitalize_first_letter(text)
        if needs_punctuation and not is_truncated:
            text += "."
        if self._options.style == "alt-text":
            text, is_shortened = postprocess.format_alt_text(text)
            is_truncated |= is_shortened
        confidence = hypothesis.confidence if text else 0
        return replace(hypothesis, text=text, truncated=is_truncated, confidence=confidence)


def _to_candidate(hypothesis: Hypothesis) -> Candidate:
    score = round(hypothesis.score, 4)
    return Candidate(caption=hypothesis.text, score=score, confidence=hypothesis.confidence)
