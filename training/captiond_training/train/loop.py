"""The epoch loop, with validation, checkpoints and early stopping."""

import time
from pathlib import Path

import numpy as np

from captiond_core.errors import CaptiondError, ErrorCode
from captiond_core.ids import hash_text
from captiond_core.inference.checkpoints.checkpoint import CONFIG_FILE, TOKENIZER_FILE, WEIGHTS_FILE
from captiond_core.inference.models.encoder_decoder.decoders import build_decoder
from captiond_core.inference.models.encoder_decoder.framework import keras, tf
from captiond_core.inference.models.encoder_decoder.manifest import Manifest
from captiond_core.inference.models.encoder_decoder.network import Network
from captiond_core.inference.models.encoder_decoder.runner import EncoderDecoderRunner
from captiond_core.inference.models.encoder_decoder.vocabulary import UNKNOWN_TOKEN_ID, Vocabulary
from captiond_core.schemas.options import Options
from captiond_core.settings import Settings
from captiond_training.common.history import (
    HistoryRecord,
    find_best_record,
    format_metrics,
    should_stop_early,
)
from captiond_training.common.output_directory import OutputDirectory, save_state_dict
from captiond_training.common.reporter import Reporter
from captiond_training.common.validation import Validator, compute_train_metrics
from captiond_training.data.splits import Splits
from captiond_training.train.batches import BatchLoader
from captiond_training.train.features import FeatureStore, load_pretrained_encoder
from captiond_training.train.model_card import build_scores_table, format_model_card
from captiond_training.train.recipe import TrainRecipe, VocabularyConfig
from captiond_training.train.trainer import Trainer

_MAX_UNKNOWN_TOKEN_FRACTION = 0.25


class TrainingLoop:
    def __init__(
        self,
        recipe: TrainRecipe,
        splits: Splits,
        output_directory: OutputDirectory,
        reporter: Reporter,
        *,
        encoder_weights: str | None,
        settings: Settings,
    ) -> None:
        self._recipe = recipe
        self._splits = splits
        self._output_directory = output_directory
        self._reporter = reporter
        self._vocabulary = vocabulary = _build_vocabulary(recipe.vocabulary, splits)
        encoder, self._encoder_source = load_pretrained_encoder(
            recipe.encoder, encoder_weights, settings
        )
        self._feature_store = feature_store = FeatureStore(encoder, recipe.encoder, settings)
        self._manifest = manifest = Manifest(
            encoder=recipe.encoder,
            decoder=recipe.decoder,
            features=encoder.output.shape[1:],
            vocabulary_size=len(vocabulary.words),
            max_words=recipe.vocabulary.max_per_caption,
            search=recipe.search,
        )
        keras.utils.set_random_seed(recipe.training.seed)
        self._network = network = Network(encoder, build_decoder(manifest), manifest)
        train_loader, self._validation_loader = (
            BatchLoader(examples, feature_store, vocabulary, manifest, recipe.training.batch_images)
            for examples in (splits.train, splits.validation)
        )
        self._trainer = Trainer(network.decoder, train_loader, recipe.training)
        runner = EncoderDecoderRunner(
            manifest,
            vocabulary,
            network.get_functions(),
            revision="",
            engine_build="",
            device="cpu",
        )
        self._validator = Validator(splits.validation, runner, feature_store.load_batch)
        self._run_digest = hash_text(
            f"{recipe.model_dump_json()}{feature_store.encoder_digest}{splits.fingerprint}"
        ).hex()
        self._history, self._state = output_directory.load_checkpoint(self._run_digest)

    def run_epochs(self) -> None:
        """Train from the last checkpoint, if any, then restore the best epoch's weights."""
        self._cache_features()
        config = self._recipe.training
        history = self._history
        decoder = self._network.decoder
        variables = self._trainer.get_variables()
        if history:
            self._reporter.log_message(f"Resuming after epoch {len(history)}.")
            for index, variable in enumerate(variables):
                variable.assign(self._state[f"state/{index}"])
        while len(history) < config.epochs and not should_stop_early(history, config.patience):
            record = self._run_epoch(len(history) + 1)
            history.append(record)
            for index, variable in enumerate(variables):
                self._state[f"state/{index}"] = np.array(variable)
            if find_best_record(history) is record:
                for index, weight in enumerate(decoder.weights):
                    self._state[f"best/{index}"] = np.array(weight)
            self._output_directory.save_checkpoint(self._run_digest, history, self._state)
            self._reporter.log_message(
                f"Epoch {len(history)} of {config.epochs}: {format_metrics(record)}"
            )
        decoder.set_weights([self._state[f"best/{index}"] for index in range(len(decoder.weights))])

    def save_model(self) -> list[list[str]]:
        """Write the model directory, and return the table of validation scores."""
        scores_by_strategy = {}
        for num_beams in sorted({1, self._manifest.search.beams}):
            strategy = f"beam {num_beams}" if num_beams > 1 else "greedy"
            scores_by_strategy[strategy] = self._validator.score_captions(
                self._build_options(num_beams)
            )
        scores_table = build_scores_table(scores_by_strategy)
        model_card = format_model_card(
            self._recipe,
            self._splits,
            encoder_source=self._encoder_source,
            word_count=len(self._vocabulary.words) - UNKNOWN_TOKEN_ID - 1,
            history=self._history,
            scores_table=scores_table,
        )
        self._output_directory.save_model(self._write_model_files, self._recipe, model_card)
        best_epoch = find_best_record(self._history)["epoch"]
        self._reporter.log_message(f"Saved epoch {best_epoch} to {self._output_directory.path}")
        return scores_table

    def _cache_features(self) -> None:
        self._reporter.log_message("Computing the features that are not in the cache.")
        for examples, view_count in (
            (self._splits.train, self._recipe.training.views),
            (self._splits.validation, 1),
        ):
            with self._reporter.open_progress() as update_progress:
                self._feature_store.compute_features(examples, view_count, update_progress)

    def _run_epoch(self, epoch: int) -> HistoryRecord:
        start_time = time.perf_counter()
        try:
            with self._reporter.open_progress() as update_progress:
                train_totals = self._trainer.train_epoch(epoch, update_progress)
        except tf.errors.ResourceExhaustedError:
            raise CaptiondError(
                ErrorCode.OUT_OF_MEMORY, "Out of memory. Lower training.batch_images."
            ) from None
        validation_metrics = self._validator.compute_metrics(
            self._trainer.evaluate_loss(self._validation_loader),
            self._build_options(num_beams=1),
            recipe_section="training",
        )
        record = {
            "epoch": epoch,
            **compute_train_metrics(train_totals),
            **validation_metrics,
            "learning_rate": self._trainer.learning_rate,
            "seconds": time.perf_counter() - start_time,
        }
        return {name: round(value, 6) for name, value in record.items()}

    def _build_options(self, num_beams: int) -> Options:
        return Options(beams=num_beams, max_tokens=self._manifest.max_words)

    def _write_model_files(self, directory: Path) -> None:
        save_state_dict(self._network.get_weights(), directory / WEIGHTS_FILE)
        self._vocabulary.save(directory / TOKENIZER_FILE)
        (directory / CONFIG_FILE).write_text(self._manifest.model_dump_json(indent=2) + "\n")


def _build_vocabulary(config: VocabularyConfig, splits: Splits) -> Vocabulary:
    captions = [text for example in splits.train.values() for text in example.references]
    vocabulary = Vocabulary.from_captions(
        captions, min_count=config.min_count, max_size=config.max_size
    )
    token_ids = [token_id for text in captions for token_id in vocabulary.tokenize(text)]
    unknown_fraction = token_ids.count(UNKNOWN_TOKEN_ID) / max(1, len(token_ids))
    if unknown_fraction > _MAX_UNKNOWN_TOKEN_FRACTION:
        raise CaptiondError(
            ErrorCode.INVALID_REQUEST,
            f"{unknown_fraction:.0%} of the caption words are out of vocabulary with "
            f"vocabulary.min_count={config.min_count}. "
            "Add captions, or use --set vocabulary.min_count=1.",
        )
    return vocabulary
