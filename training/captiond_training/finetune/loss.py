"""The fine-tuning loss, computed on packed sequences."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn import functional

from captiond_core.inference.decoding.rerank import compute_sample_weights
from captiond_training.finetune.architectures import Tensor
from captiond_training.finetune.dataset import CaptionDataset, Sample

_PAD_TO_MULTIPLE = 8  # kernels are compiled and cached for each shape
_IGNORE_INDEX = -100


def compute_loss(
    dataset: CaptionDataset,
    samples: Sequence[Sample],
    *,
    label_smoothing: float = 0,
    consensus_power: float = 0,
) -> tuple[Tensor, list[float]]:
    """Return (loss_sum, [nll_sum, correct_count, token_count]).

    Only `loss_sum` includes label smoothing and consensus weights.
    """
    model = dataset.model
    image_embeds = dataset.get_image_embeds([sample.digest for sample in samples])
    packed_arrays = _pack_samples(model.prompt_ids, samples)
    input_ids, targets, position_ids, segment_ids = map(model.to_tensor, packed_arrays)
    attention_mask = _build_attention_mask(segment_ids).to(model.compute_dtype)
    has_target = targets != _IGNORE_INDEX
    with model.enable_autocast():
        hidden_states = model.run_decoder(
            image_embeds,
            input_ids,
            position_ids=position_ids,
            attention_mask=attention_mask,
            use_cache=False,
        ).last_hidden_state
        logits = model.decoder_modules[-1](hidden_states[has_target])
    targets = targets[has_target]
    logprobs = logits.float().log_softmax(-1)
    loss = nll = functional.nll_loss(logprobs, targets, reduction="none")
    if label_smoothing:
        loss = (1 - label_smoothing) * nll - label_smoothing * logprobs.mean(-1)
    if consensus_power:
        caption_weights = [
            weight
            for sample in samples
            for weight in compute_sample_weights(sample.texts, power=consensus_power)
        ]
        caption_lengths = [len(token_ids) for sample in samples for token_ids in sample.caption_ids]
        loss = loss * model.to_tensor(
            np.repeat(np.array(caption_weights, np.float32), caption_lengths)
        )
    correct_count = (logprobs.argmax(-1) == targets).sum()
    return loss.sum(), [nll.sum().item(), correct_count.item(), len(targets)]


def _pack_samples(prompt_ids: Sequence[int], samples: Sequence[Sample]) -> NDArray[np.int64]:
    """Return [input_ids, targets, position_ids, segment_ids], each with one row per sample.

    A row has one copy of the prompt, as segment 0, followed by a segment for every caption.
    """
    *prefix_ids, last_prompt_id = prompt_ids
    prefix_length = len(prefix_ids)
    max_length = prefix_length + max(sample.token_count for sample in samples)
    packed_arrays = np.zeros(
        (4, len(samples), max_length + -max_length % _PAD_TO_MULTIPLE), np.int64
    )
    input_ids, targets, position_ids, segment_ids = packed_arrays
    input_ids[:, :prefix_length] = prefix_ids
    position_ids[:, :prefix_length] = range(prefix_length)
    targets[:] = _IGNORE_INDEX
    for row_index, sample in enumerate(samples):
        start_index = prefix_length
        for segment_id, token_ids in enumerate(sample.caption_ids, start=1):
            end_index = start_index + len(token_ids)
            input_ids[row_index, start_index:end_index] = [last_prompt_id, *token_ids[:-1]]
            targets[row_index, start_index:end_index] = token_ids
            position_ids[row_index, start_index:end_index] = range(
                prefix_length, prefix_length + len(token_ids)
            )
            segment_ids[row_index, start_index:end_index] = segment_id
            start_index = end_index
    return packed_arrays


def _build_attention_mask(segment_ids: Tensor) -> Tensor:
    """Return an additive causal mask that restricts a token to segment 0 and its own segment."""
    indices = torch.arange(segment_ids.shape[1], device=segment_ids.device)
    key_segments = segment_ids[:, None]
    is_visible = (key_segments == 0) | (key_segments == segment_ids[..., None])
    is_causal = indices <= indices[:, None]
    return torch.where((is_visible & is_causal)[:, None], 0.0, -torch.inf)
