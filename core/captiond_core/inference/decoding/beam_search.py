"""Incremental beam search for one prompt. With one beam it is greedy search."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import NamedTuple

from captiond_core.inference.decoding.logits_processors import LogitsProcessor
from captiond_core.inference.decoding.stopping import Detokenize, StoppingCriteria
from captiond_core.inference.runner import TopLogprobs
from captiond_core.schemas.items import Token, TraceStep

_TRACE_ALTERNATIVE_COUNT = 4


class _Beam(NamedTuple):
    token_ids: tuple[int, ...] = ()
    text: str = ""
    logprob: float = 0  # before penalties
    score: float = 0  # after penalties
    trace: tuple[TraceStep, ...] = ()


class _Expansion(NamedTuple):
    score: float
    parent_index: int
    token_id: int | None  # None ends the sequence
    logprob: float = 0


@dataclass(frozen=True)
class Hypothesis:
    text: str
    score: float
    confidence: float
    truncated: bool
    next_token_text: str  # the text of the token that exceeded `max_tokens`, if any
    trace: Sequence[TraceStep]


@dataclass(kw_only=True)
class BeamSearch:
    """A finished hypothesis is not replaced by a new beam, so at most `num_beams` are produced."""

    num_beams: int
    max_tokens: int
    length_penalty: float
    processors: Sequence[LogitsProcessor]
    stopping: StoppingCriteria
    detokenize: Detokenize
    records_trace: bool
    beams: list[_Beam] = field(default_factory=lambda: [_Beam()])  # empty once finished
    hypotheses: list[Hypothesis] = field(default_factory=list)

    def advance_beams(self, logprobs: Sequence[TopLogprobs]) -> list[int]:
        """Extend `beams` by one token, given `logprobs` for each. Return their parents' indices."""
        max_expansions = self.num_beams - len(self.hypotheses)
        expansions = [
            expansion
            for beam_index, top_logprobs in enumerate(logprobs)
            for expansion in islice(self._iter_expansions(beam_index, top_logprobs), max_expansions)
        ]
        expansions.sort(key=lambda expansion: -expansion.score)
        new_beams = []
        parent_indices = []
        exhausted_indices = set()
        for expansion in expansions:
            _, parent_index, token_id, _ = expansion
            if parent_index in exhausted_indices:
                continue
            parent = self.beams[parent_index]
            is_at_limit = len(parent.token_ids) == self.max_tokens
            if token_id is None or is_at_limit:
                self.hypotheses.append(self._build_hypothesis(parent, expansion))
                if is_at_limit:
                    exhausted_indices.add(parent_index)
            else:
                new_beams.append(
                    self._extend_beam(parent, token_id, expansion, logprobs[parent_index])
                )
                parent_indices.append(parent_index)
            if len(new_beams) + len(self.hypotheses) == self.num_beams:
                break
        self.beams = new_beams
        return parent_indices

    def _iter_expansions(self, beam_index: int, top_logprobs: TopLogprobs) -> Iterator[_Expansion]:
        """Yield a beam's expansions by descending score. All stop tokens form one expansion."""
        beam = self.beams[beam_index]
        tokens = [
            (logprob, logprob, token_id)
            for token_id, logprob in zip(*top_logprobs, strict=True)
            if logprob > -math.inf
        ]
        banned_ids: set[int] = set()
        for processor in self.processors:
            tokens = processor.rescore_tokens(beam.token_ids, tokens)
            banned_ids |= processor.get_banned_tokens(
                beam.token_ids, beam.text, top_logprobs.token_ids
            )
        stopping = self.stopping
        is_complete = stopping.is_complete is not None and stopping.is_complete(beam.text)
        is_stop_token = partial(stopping.is_stop_token, beam.text, is_complete, self.detokenize)
        has_expansion = has_stop_expansion = False
        for score, logprob, token_id in tokens:
            if not is_stop_token(token_id):
                if token_id not in banned_ids:
                    has_expansion = True
                    yield _Expansion(beam.score + score, beam_index, token_id, logprob)
            elif not has_stop_expansion and stopping.can_stop(beam.text):
                has_expansion = has_stop_expansion = True
                if is_complete and self.num_beams > 1:
                    # Sum over all stop tokens: each has a low individual probability.
                    stop_scores = (token[0] for token in tokens if is_stop_token(token[2]))
                    score = math.log(sum(map(math.exp, stop_scores)) or math.ulp(0))
                yield _Expansion(beam.score + score, beam_index, None)
        if not has_expansion:
            yield _Expansion(beam.score + (tokens[-1][0] if tokens else 0), beam_index, None)

    def _extend_beam(
        self, beam: _Beam, token_id: int, expansion: _Expansion, top_logprobs: TopLogprobs
    ) -> _Beam:
        token_ids = (*beam.token_ids, token_id)
        trace = beam.trace
        if self.records_trace:
            alternatives = (
                self._build_trace_token(alternative_id, logprob)
                for alternative_id, logprob in zip(*top_logprobs, strict=True)
                if alternative_id != token_id and logprob > -math.inf
            )
            token = self._build_trace_token(token_id, expansion.logprob)
            top_alternatives = list(islice(alternatives, _TRACE_ALTERNATIVE_COUNT))
            trace = (*trace, TraceStep(**vars(token), rivals=top_alternatives))
        total_logprob = beam.logprob + expansion.logprob
        return _Beam(token_ids, self.detokenize(token_ids), total_logprob, expansion.score, trace)

    def _build_trace_token(self, token_id: int, logprob: float) -> Token:
        is_eos = token_id in self.stopping.eos_token_ids
        token_text = "<end>" if is_eos else self.detokenize([token_id])
        return Token(token=token_text, probability=round(math.exp(logprob), 4))

    def _build_hypothesis(self, beam: _Beam, expansion: _Expansion) -> Hypothesis:
        token_id = expansion.token_id
        score = expansion.score if token_id is None else beam.score
        token_count = max(1, len(beam.token_ids))
        return Hypothesis(
            text=beam.text,
            score=score / token_count**self.length_penalty,
            confidence=round(math.exp(beam.logprob / token_count), 4),
            truncated=token_id is not None,
            next_token_text="" if token_id is None else self.detokenize([token_id]),
            trace=beam.trace,
        )
