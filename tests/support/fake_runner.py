"""A model runner whose token probabilities are given by the test."""

import math

import numpy as np

from captiond_core.images.decode import ResizeSpec
from captiond_core.inference.runner import ModelRunner, RunnerInfo, compute_top_logprobs
from captiond_core.schemas.capabilities import INSTRUCT_CAPABILITIES


class FakeRunner(ModelRunner):
    """Each input's `image_embeds` is a language model.

    A model maps the generated tokens to the next token's probabilities. The token "" is EOS.
    """

    def __init__(self, **info_overrides):
        info_fields = {
            "revision": "",
            "engine_build": "",
            "capabilities": INSTRUCT_CAPABILITIES,
            "max_batch_size": 16,
            "eos_token_ids": frozenset({0}),
        }
        self.info = RunnerInfo(**info_fields | info_overrides)
        self.vocabulary = [""]
        self.batch_sizes = []
        self.decoded_row_count = 0

    def get_resize_spec(self, options):
        return ResizeSpec.from_square_side(8)

    def get_max_sequences(self, model_input):
        return 64

    def prefill(self, inputs, *, max_steps, max_sequences):
        self.batch_sizes.append(len(inputs))
        batch = _FakeDecodeBatch(self, inputs, max_steps, max_sequences)
        return batch, batch.compute_logprobs()

    def detokenize(self, token_ids):
        return "".join(self.vocabulary[token_id] for token_id in token_ids)


class _FakeDecodeBatch:
    def __init__(self, runner, inputs, max_steps, max_sequences):
        self._runner = runner
        self._rows = [(model_input.image_embeds, ()) for model_input in inputs]
        self._max_steps = max_steps
        self._max_sequences = max_sequences

    def decode_step(self, token_ids):
        self._runner.decoded_row_count += len(token_ids)
        self._rows = [
            (model, (*history, self._runner.vocabulary[token_id]))
            for (model, history), token_id in zip(self._rows, token_ids, strict=True)
        ]
        assert all(len(history) <= self._max_steps for _, history in self._rows)
        assert len(self._rows) <= self._max_sequences
        return self.compute_logprobs()

    def reorder_cache(self, indices):
        self._rows = [self._rows[index] for index in indices]

    def compute_logprobs(self):
        vocabulary = self._runner.vocabulary
        distributions = [model(history) for model, history in self._rows]
        vocabulary += sorted(
            {token for distribution in distributions for token in distribution} - set(vocabulary)
        )
        logits = [
            [
                math.log(distribution[token]) if token in distribution else -np.inf
                for token in vocabulary
            ]
            for distribution in distributions
        ]
        return compute_top_logprobs(np.array(logits, np.float32))


def make_scripted_model(tokens):
    """Return a model that emits `tokens` in order, and EOS when the next token is banned."""
    return lambda history: {"": 1e-9} | dict.fromkeys(tokens[len(history) :][:1], 1)
