"""The fine-tuning loop. A stage runs in rounds of training steps, validation and a checkpoint."""

import math
import time
from collections.abc import Iterator
from functools import partial
from itertools import count, islice

import numpy as np
import torch

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.ids import hash_text
from captiond_core.schemas.options import Options
from captiond_core.settings import Settings
from captiond_training.common.history import (
    HistoryRecord,
    find_best_record,
    format_metrics,
    should_stop_early,
)
from captiond_training.common.output_directory import OutputDirectory, StateDict
from captiond_training.common.reporter import Reporter
from captiond_training.common.validation import (
    LossTotals,
    Validator,
    check_divergence,
    compute_train_metrics,
)
from captiond_training.data.splits import Splits
from captiond_training.finetune.architectures import TrainableModel
from captiond_training.finetune.comparison import EvalSplits
from captiond_training.finetune.dataset import CaptionDataset, Sample
from captiond_training.finetune.loss import compute_loss
from captiond_training.finetune.lr_schedule import LrSchedule
from captiond_training.finetune.recipe import EncoderStage, FinetuneRecipe
from captiond_training.finetune.trainer import Trainer
from captiond_training.finetune.validation_runner import ValidationRunner
from captiond_training.finetune.weights import ModelWeights

_PROGRESS_TOTAL = 100
_STAGE_VALIDATION_TIME_FACTOR = 2  # later stages train the encoder, so no features are cached
_VALIDATION_TO_TRAIN_TIME_RATIO = 0.8  # per image; used until a validation has been timed


class FinetuneLoop:
    def __init__(
        self,
        model: TrainableModel,
        recipe: FinetuneRecipe,
        splits: Splits,
        eval_splits: EvalSplits,
        output_directory: OutputDirectory,
        reporter: Reporter,
        *,
        base_name: str,
        settings: Settings,
    ) -> None:
        self._model = model
        self._recipe = recipe
        self._output_directory = output_directory
        self._reporter = reporter
        # `images_at_once` affects only memory use, so it may change when a run is resumed.
        recipe_json = recipe.model_dump_json(exclude={"training": {"images_at_once"}})
        self._run_digest = hash_text(
            f"{recipe_json}{model.checkpoint.revision}{splits.fingerprint}"
        ).hex()
        self.history, self._resume_state = output_directory.load_checkpoint(self._run_digest)
        self._best_state: StateDict = {
            name: array for name, array in self._resume_state.items() if name.startswith("best/")
        }
        validation_limit = eval_splits.validation_limit
        if self.history:
            validation_limit = self.history[0]["validation_images"]
        validation_examples = dict(islice(eval_splits.validation.items(), validation_limit))
        self.validation_count = len(validation_examples)
        self._validation_duration_s = 0.0  # 0 until a validation has been timed
        self._train_dataset = CaptionDataset(model, splits.train, settings)
        self._validation_dataset = CaptionDataset(model, validation_examples, settings)
        self._finetune_config = self._train_dataset.build_finetune_config(base_name)
        torch.manual_seed(recipe.training.seed)
        self._weights = ModelWeights(model, recipe.lora)
        self._validator = Validator(
            validation_examples,
            ValidationRunner(model, self._finetune_config),
            self._validation_dataset.get_image_embeds,
        )

    def run_stages(self, deadline: float) -> None:
        """Run the stages until `deadline` (monotonic time), then restore the best weights."""
        stages = self._recipe.stages
        stage_names = list(stages)
        if self.history:
            self._reporter.log_message(f"Resuming after round {len(self.history)}.")
            stage_names = stage_names[stage_names.index(self.history[-1]["stage"]) :]
        remaining_epochs = sum(stages[stage_name].epochs for stage_name in stage_names)
        try:
            for stage_name in stage_names:
                time_fraction = stages[stage_name].epochs / remaining_epochs
                now = time.monotonic()
                self._run_stage(stage_name, now + time_fraction * (deadline - now))
                remaining_epochs -= stages[stage_name].epochs
        except torch.OutOfMemoryError:
            raise CaptiondError(
                ErrorCode.OUT_OF_MEMORY, "The GPU ran out of memory. Lower training.images_at_once."
            ) from None

    def save_model(self, model_card: str) -> None:
        write_model = partial(self._weights.save_pretrained, config=self._finetune_config)
        self._output_directory.save_model(write_model, self._recipe, model_card)

    def _run_stage(self, stage_name: str, deadline: float) -> None:
        stage = self._recipe.stages[stage_name]
        config = self._recipe.training
        trainer = Trainer(self._weights, stage, config)
        steps_per_epoch = math.ceil(len(self._train_dataset) / config.batch_images)
        schedule = LrSchedule(stage.epochs * steps_per_epoch)
        if self._resume_state:
            trainer.load_state_dict(self._resume_state)
            schedule.step = self.history[-1]["step"]
            schedule.progress = self.history[-1]["position"]
            self._resume_state = {}
        else:
            self._snapshot_best_weights(trainer)
            self._validation_duration_s *= _STAGE_VALIDATION_TIME_FACTOR
        batches = islice(self._iter_batches(stage_name), schedule.step, None)
        while schedule.progress < 1 and not should_stop_early(
            self.history, config.patience, stage=stage_name
        ):
            start_time = time.monotonic()
            if self._validation_duration_s and start_time + self._validation_duration_s >= deadline:
                action = "stopping" if schedule.step else "skipping"
                self._reporter.log_message(f"Time limit reached: {action} stage {stage_name}.")
                break
            image_count, loss_totals = self._train_round(
                stage_name, trainer, schedule, batches, deadline
            )
            validation_start_time = time.monotonic()
            previous_epoch = self.history[-1]["epoch"] if self.history else 0
            record = {
                "stage": stage_name,
                "epoch": previous_epoch + image_count / len(self._train_dataset),
                "step": schedule.step,
                "position": schedule.progress,
                **compute_train_metrics(loss_totals),
                "validation_images": self.validation_count,
                **self._validate_model(stage_name),
                "seconds": time.monotonic() - start_time,
            }
            self.history.append(record)
            if find_best_record(self.history) is record:
                self._snapshot_best_weights(trainer)
            self._output_directory.save_checkpoint(
                self._run_digest, self.history, trainer.get_state_dict() | self._best_state
            )
            self._validation_duration_s = time.monotonic() - validation_start_time
            self._reporter.log_message(
                f"Round {len(self.history)}, {stage_name}, to epoch {record['epoch']:.2f}: "
                f"{format_metrics(record)}"
            )
        for name, weight in trainer.trainable_weights.items():
            weight.data.copy_(torch.from_numpy(self._best_state[f"best/{name}"]))

    def _iter_batches(self, stage_name: str) -> Iterator[tuple[list[Sample], bool]]:
        """Yield (batch, is_epoch_end) indefinitely."""
        config = self._recipe.training
        for epoch in count():
            seed = f"{config.seed} {stage_name} {epoch}"
            batches = self._train_dataset.build_batches(config.batch_images, seed=seed)
            yield from ((batch, batch is batches[-1]) for batch in batches)

    def _train_round(
        self,
        stage_name: str,
        trainer: Trainer,
        schedule: LrSchedule,
        batches: Iterator[tuple[list[Sample], bool]],
        deadline: float,
    ) -> tuple[int, LossTotals]:
        """Train until the next validation is due. Return the image count and the loss totals."""
        config = self._recipe.training
        is_encoder_stage = isinstance(self._recipe.stages[stage_name], EncoderStage)
        for module in [self._model.module] if is_encoder_stage else self._model.decoder_modules:
            module.train()
        image_count = 0
        loss_totals = np.zeros(3)
        round_start_time = time.monotonic()
        with self._reporter.open_progress() as update_progress:
            for batch, is_epoch_end in batches:
                step_start_time = time.monotonic()
                torch.manual_seed(config.seed + schedule.step)  # reproducible dropout on resume
                lr_factor = schedule.get_lr_factor(
                    warmup_fraction=config.warm_up, final_factor=config.floor
                )
                loss_totals += trainer.train_batch(self._train_dataset, batch, lr_factor)
                image_count += len(batch)
                check_divergence(loss_totals, stage_name)
                now = time.monotonic()
                seconds_per_image = (now - round_start_time) / image_count
                validation_duration_s = self._validation_duration_s or (
                    _VALIDATION_TO_TRAIN_TIME_RATIO * seconds_per_image * self.validation_count
                )
                remaining_s = deadline - validation_duration_s - now
                schedule.record_step(duration_s=now - step_start_time, remaining_s=remaining_s)
                update_progress(int(schedule.progress * _PROGRESS_TOTAL), _PROGRESS_TOTAL, "")
                is_validation_due = is_epoch_end or image_count >= config.round_images
                if schedule.progress >= 1 or (
                    is_validation_due and remaining_s > 2 * validation_duration_s
                ):
                    break
        return image_count, loss_totals

    def _validate_model(self, stage_name: str) -> HistoryRecord:
        dataset = self._validation_dataset
        self._model.module.eval()
        with torch.no_grad():
            batches = dataset.build_batches(self._recipe.training.images_at_once)
            loss_totals = np.sum([compute_loss(dataset, batch)[1] for batch in batches], 0)
            return self._validator.compute_metrics(
                loss_totals, Options(), recipe_section=stage_name
            )

    def _snapshot_best_weights(self, trainer: Trainer) -> None:
        self._best_state = {
            f"best/{name}": weight.detach().cpu().numpy().copy()
            for name, weight in trainer.trainable_weights.items()
        }
