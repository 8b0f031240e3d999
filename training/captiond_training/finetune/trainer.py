"""The optimizer and the training step of one stage."""

from collections.abc import Sequence

import numpy as np
import torch
from more_itertools import chunked

from captiond_training.common.output_directory import StateDict
from captiond_training.common.validation import LossTotals
from captiond_training.finetune.dataset import CaptionDataset, Sample
from captiond_training.finetune.loss import compute_loss
from captiond_training.finetune.recipe import Stage, TrainingConfig
from captiond_training.finetune.weights import ModelWeights

_WEIGHT_KEY = "now"  # the checkpoint's key prefix for current weights
_OPTIMIZER_KEYS = ("step", "exp_avg", "exp_avg_sq")


class Trainer:
    def __init__(self, weights: ModelWeights, stage: Stage, config: TrainingConfig) -> None:
        self._config = config
        learning_rates = weights.unfreeze_stage(stage)
        self.trainable_weights = {name: weights.parameters[name] for name in learning_rates}
        parameter_groups = [
            {
                "params": [weight],
                "peak_lr": learning_rates[name],
                "weight_decay": config.weight_decay if weight.ndim > 1 else 0.0,
            }
            for name, weight in self.trainable_weights.items()
        ]
        self._optimizer = torch.optim.AdamW(parameter_groups, betas=(0.9, 0.98), fused=True)

    def train_batch(
        self, dataset: CaptionDataset, batch: Sequence[Sample], lr_factor: float
    ) -> LossTotals:
        """Run one optimizer step, accumulating gradients over micro-batches of similar length."""
        config = self._config
        loss_totals = np.zeros(3)
        token_count = sum(sample.token_count for sample in batch)
        samples = sorted(batch, key=lambda sample: sample.token_count)
        for micro_batch in chunked(samples, config.images_at_once):
            loss, micro_batch_totals = compute_loss(
                dataset,
                micro_batch,
                label_smoothing=config.label_smoothing,
                consensus_power=config.agreement,
            )
            (loss / token_count).backward()
            loss_totals += micro_batch_totals
        torch.nn.utils.clip_grad_norm_(self.trainable_weights.values(), config.clip_norm)
        for group in self._optimizer.param_groups:
            group["lr"] = group["peak_lr"] * lr_factor
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss_totals

    def get_state_dict(self) -> StateDict:
        """Return the weights and optimizer state. On a CPU, the arrays are views, not copies."""
        return {
            f"{key}/{name}": tensor.detach().cpu().numpy()
            for name, weight in self.trainable_weights.items()
            for key, tensor in {
                _WEIGHT_KEY: weight,
                **self._optimizer.state.get(weight, {}),
            }.items()
        }

    def load_state_dict(self, state: StateDict) -> None:
        for name, weight in self.trainable_weights.items():
            weight.data.copy_(torch.from_numpy(state[f"{_WEIGHT_KEY}/{name}"]))
            if f"step/{name}" in state:
                self._optimizer.state[weight] = {
                    key: torch.tensor(state[f"{key}/{name}"], device=weight.device)
                    for key in _OPTIMIZER_KEYS
                }
