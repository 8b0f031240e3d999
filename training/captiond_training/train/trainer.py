"""The decoder's optimizer, loss, and training and evaluation steps."""

import math
from typing import Any

import numpy as np

from captiond_core.inference.models.encoder_decoder.framework import keras, tf
from captiond_training.common.reporter import ProgressCallback
from captiond_training.common.validation import LossTotals
from captiond_training.train.batches import BatchLoader
from captiond_training.train.recipe import TrainingConfig

_FINAL_LR_FACTOR = 0.02


class Trainer:
    def __init__(self, decoder: Any, loader: BatchLoader, config: TrainingConfig) -> None:
        self._decoder = decoder
        self._loader = loader
        self._config = config
        total_steps = config.epochs * len(loader)
        warmup_steps = math.ceil(config.warm_up * total_steps)
        schedule = keras.optimizers.schedules.CosineDecay(
            0.0,
            max(1, total_steps - warmup_steps),
            _FINAL_LR_FACTOR,
            warmup_target=config.learning_rate,
            warmup_steps=max(1, warmup_steps),
        )
        self._optimizer = keras.optimizers.AdamW(
            schedule, config.weight_decay, beta_2=0.98, global_clipnorm=config.clip_norm
        )
        self._optimizer.exclude_from_weight_decay(
            [weight for weight in decoder.weights if weight.ndim < 2]
        )
        self._optimizer.build(decoder.trainable_variables)
        self._train_function, self._eval_function = (
            tf.function(step_function, input_signature=loader.signature, autograph=False)
            for step_function in (self._run_train_step, self._run_eval_step)
        )

    @property
    def learning_rate(self) -> float:
        return float(self._optimizer.learning_rate)

    def get_variables(self) -> list[Any]:
        """Return all variables needed to resume training, including the dropout seeds."""
        return [*self._decoder.variables, *self._optimizer.variables]

    def train_epoch(self, epoch: int, update_progress: ProgressCallback) -> LossTotals:
        loss_totals = np.zeros(3)
        dataset = self._loader.build_dataset(
            seed=f"{self._config.seed} {epoch}", view_count=self._config.views
        )
        for step, batch in enumerate(dataset, start=1):
            loss_totals += self._train_function(*batch).numpy()
            update_progress(step, len(self._loader), "")
        return loss_totals

    def evaluate_loss(self, loader: BatchLoader) -> LossTotals:
        batch_totals = [self._eval_function(*batch).numpy() for batch in loader.build_dataset()]
        return np.asarray(np.sum(batch_totals, 0, float))

    def _run_train_step(self, features: Any, token_ids: Any) -> Any:
        with tf.GradientTape() as tape:
            loss, loss_totals = self._compute_loss(features, token_ids, training=True)
        weights = self._decoder.trainable_variables
        gradients = list(map(tf.convert_to_tensor, tape.gradient(loss, weights)))
        self._optimizer.apply(gradients, weights)
        return loss_totals

    def _run_eval_step(self, features: Any, token_ids: Any) -> Any:
        _, loss_totals = self._compute_loss(features, token_ids, training=False)
        return loss_totals

    def _compute_loss(self, features: Any, token_ids: Any, *, training: bool) -> tuple[Any, Any]:
        """Return (loss, [nll_sum, correct_count, token_count]). Only `loss` is label-smoothed."""
        targets = token_ids[..., 1:]
        input_ids = tf.where(targets > 0, token_ids[..., :-1], 0)
        logits = self._decoder(tf.cast(features, tf.float32), input_ids, training=training)
        targets = tf.boolean_mask(targets, targets > 0)
        nll = tf.nn.sparse_softmax_cross_entropy_with_logits(targets, logits)
        # The cross-entropy against a uniform distribution equals `nll + smoothing_term`.
        smoothing_term = tf.gather(logits, targets, batch_dims=1) - tf.reduce_mean(logits, -1)
        is_correct = tf.cast(tf.argmax(logits, -1, tf.int32) == targets, tf.float32)
        loss_totals = [tf.reduce_sum(values) for values in (nll, is_correct, tf.ones_like(nll))]
        loss = tf.reduce_mean(nll + self._config.label_smoothing * smoothing_term)
        return loss, tf.stack(loss_totals)
