"""`captiond finetune` and its library interface, on small models with seeded weights."""

import io
import json
import math
import re
import zipfile
from dataclasses import replace
from itertools import product
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from captiond_core.errors import CaptiondError
from captiond_core.inference.checkpoints.checkpoint import Checkpoint
from captiond_core.inference.decoding import rerank
from captiond_core.settings import Settings
from captiond_training.common.output_directory import OutputDirectory
from captiond_training.common.reporter import NULL_REPORTER
from captiond_training.data.splits import DatasetSpec, build_splits
from captiond_training.evaluation.bootstrap import Estimate
from captiond_training.finetune import comparison
from captiond_training.finetune.lr_schedule import LrSchedule
from captiond_training.finetune.pipeline import run_finetuning
from captiond_training.finetune.recipe import load_recipe
from tests.support.service import run_command
from tests.support.shapes_dataset import SHAPE_CLASSES, draw_shape

ARCHITECTURES = ["smolvlm", "wide_vit_gpt2"]
STAGES = ["decoder", "upper_encoder", "everything"]
DECODER_PATTERN = r"text_model|lm_head|^decoder\.|enc_to_dec_proj"
TRAINED_WEIGHT_PATTERNS = {
    "lora": r"text_model\.layers.*_proj\.weight|\.h\.\d\.\w+\.(c_\w+|q_attn)\.weight",
    "decoder": DECODER_PATTERN,
    "upper_encoder": rf"{DECODER_PATTERN}|encoder\.layers?\.1\.|post_layernorm|connector"
    r"|^encoder\.layernorm",
    "everything": r"^(?!.*pooler)",
}


@pytest.fixture
def create_run(shapes, small_model, cache_dir, tmp_path):
    """A factory for a `FinetuneLoop` that has not started, bundled with its dependencies."""
    from captiond_training.finetune.architectures import get_model_class
    from captiond_training.finetune.loop import FinetuneLoop

    def create_run(architecture, recipe_name, *overrides, log_message=print, output_name="tuned"):
        settings = Settings(cache_dir=cache_dir)
        recipe = load_recipe(recipe_name, overrides)
        checkpoint = Checkpoint.from_directory(small_model(architecture), name="base")
        splits = build_splits(
            DatasetSpec(shapes / "captions.txt", shapes),
            settings=settings,
            **recipe.training.model_dump(include={"validation_share", "subsample", "seed"}),
        )
        model = get_model_class(checkpoint)(checkpoint, "cpu", settings)
        output_directory = OutputDirectory(tmp_path / output_name, overwrite=False)
        loop = FinetuneLoop(
            model,
            recipe,
            splits,
            comparison.EvalSplits.from_examples(splits.validation, None),
            output_directory,
            replace(NULL_REPORTER, log_message=log_message),
            base_name="",
            settings=settings,
        )
        return SimpleNamespace(
            loop=loop, model=model, splits=splits, settings=settings, output=output_directory
        )

    return create_run


def train_and_load_weights(run):
    with run.output:
        run.loop.run_stages(math.inf)
        run.loop.save_model("")
    checkpoint = Checkpoint.from_directory(run.output.path, name="tuned")
    return {name: checkpoint.load_tensor(name) for name in checkpoint.files_by_tensor}


@pytest.mark.heavy
def test_model_tuned_on_corrections_is_served_by_worker(small_model, create_service, tmp_path):
    def build_caption(color):
        """Return a long, repetitive, two-sentence caption with an unusual first word."""
        return f"Shape in {color}. A small program drew this simple shape."

    service = create_service(model=small_model("smolvlm")).start()
    cases = [(*shape_class, seed) for shape_class, seed in product(SHAPE_CLASSES, range(8))]
    _, items = service.run_job([draw_shape(*case) for case in cases])
    for (color, _, _), item in zip(cases, items, strict=True):
        service.client.correct(item.id, build_caption(color))
    with zipfile.ZipFile(io.BytesIO(b"".join(service.client.training_set()))) as archive:
        archive.extractall(tmp_path)

    model_directory = tmp_path / "tuned"
    result = service.run_cli(
        *("finetune", "--captions", tmp_path / "captions.json", "--images", tmp_path / "images"),
        *("--output", model_directory, "--set=lora.epochs=30"),
        *("--set=lora.learning_rate=0.004", "--set=training.patience=30"),
    )
    assert result.returncode == 0, result.stderr
    assert result.stderr.index("The test split is small") < result.stderr.index("Round 1,")
    assert re.search(r"ROUGE-L +0\.\d+ \(.*\) +1\.000 \(.*\) +\+.* unclear", result.stdout)
    model_card_path = model_directory / "README.md"
    assert "| ROUGE-L |" in model_card_path.read_text()
    assert (model_directory / "model.safetensors").stat().st_mode == model_card_path.stat().st_mode
    metrics = json.loads((model_directory / "evaluation/metrics.json").read_text())
    test_names = (model_directory / "held-out.txt").read_text().split()
    assert metrics["data"]["scored_images"] == len(test_names) == 4

    assert service.run_cli("models", "add", model_directory).stdout == "tuned\n"
    images = [draw_shape(color, shape, "new") for color, shape in SHAPE_CLASSES]
    _, items = service.run_job(images, options={"model": "tuned"})
    assert [item.caption for item in items] == [build_caption(color) for color, _ in SHAPE_CLASSES]
    assert all(model.recipe.startswith("int8") for model in service.client.models())


@pytest.mark.heavy
def test_run_finetuning_writes_model_and_returns_comparison(
    small_model, shapes, cache_dir, tmp_path
):
    base_model = str(small_model("smolvlm"))
    evaluation = run_finetuning(
        DatasetSpec(shapes / "captions.txt", shapes),
        tmp_path,
        settings=Settings(model=base_model, device="cpu", cache_dir=cache_dir),
        overrides=["lora.epochs=1"],
    )

    assert [run.name for run in evaluation.runs] == [base_model, str(tmp_path)]
    assert (evaluation.data.split, evaluation.data.scored_images) == ("held-out", 6)
    assert comparison.format_summary(evaluation) in (tmp_path / "README.md").read_text()
    assert "captiond" in Checkpoint.from_directory(tmp_path, name="tuned").read_config()
    assert not (tmp_path / "unfinished.safetensors").exists()


@pytest.mark.heavy
@pytest.mark.parametrize("stage", TRAINED_WEIGHT_PATTERNS)
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_stage_changes_exactly_its_trainable_weights(create_run, architecture, stage):
    if stage == "lora":
        run = create_run(architecture, "lora", "lora.epochs=1")
    else:
        overrides = (f"{name}.epochs={int(name == stage)}" for name in STAGES)
        run = create_run(architecture, "staged", "upper_encoder.blocks=1", *overrides)
    weights = train_and_load_weights(run)
    base_checkpoint = run.model.checkpoint
    assert weights.keys() == base_checkpoint.files_by_tensor.keys()
    changed_names = {
        name
        for name, weight in weights.items()
        if not np.array_equal(weight, base_checkpoint.load_tensor(name))
    }
    pattern = TRAINED_WEIGHT_PATTERNS[stage]
    assert changed_names == {name for name in weights if re.search(pattern, name)}


@pytest.mark.heavy
@pytest.mark.parametrize("interrupt_round", [1, 3, 6])
def test_resumed_run_matches_uninterrupted_run(create_run, interrupt_round):
    arguments = ("wide_vit_gpt2", "staged", "training.round_images=16", "decoder.epochs=1")

    def interrupt_after_round(message):
        if message.startswith(f"Round {interrupt_round},"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train_and_load_weights(create_run(*arguments, log_message=interrupt_after_round))
    with pytest.raises(CaptiondError, match="another recipe or dataset"):
        create_run(*arguments, "training.seed=1")
    messages = []
    actual_weights = train_and_load_weights(create_run(*arguments, log_message=messages.append))
    expected_weights = train_and_load_weights(create_run(*arguments, output_name="uninterrupted"))
    assert messages[0] == f"Resuming after round {interrupt_round}."
    assert all(
        np.array_equal(actual_weights[name], expected_weights[name]) for name in expected_weights
    )


@pytest.mark.heavy
def test_early_stopping_saves_weights_of_best_round(create_run, monkeypatch):
    run = create_run("smolvlm", "staged", "decoder.epochs=9")
    cider_scores = iter([1, 3, 2, 2, 1, 1, 1])
    head_snapshots = []
    validate_model = run.loop._validate_model

    def validate_with_stub_cider(stage_name):
        head_snapshots.append(run.model.module.lm_head.weight.detach().numpy().copy())
        return validate_model(stage_name) | {"validation_cider": next(cider_scores)}

    monkeypatch.setattr(run.loop, "_validate_model", validate_with_stub_cider)
    saved_lm_head = train_and_load_weights(run)["lm_head.weight"]
    expected_stages = ["decoder"] * 4 + ["upper_encoder"] * 2 + ["everything"]
    assert [record["stage"] for record in run.loop.history] == expected_stages
    assert [
        index for index, head in enumerate(head_snapshots) if np.array_equal(head, saved_lm_head)
    ] == [1]
    assert "from round 2 of 7" in comparison.format_model_card("", run.splits, run.loop.history)


@pytest.mark.heavy
@pytest.mark.parametrize("time_limit_s", [60, 137])
def test_stages_finish_by_deadline(create_run, time_limit_s, monkeypatch):
    """On the fake clock, a training step takes 1 s and a validation takes 5 s."""
    from captiond_training.finetune import loop

    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now)
    messages = []
    overrides = ("decoder.epochs=900", "training.patience=999")
    run = create_run("wide_vit_gpt2", "staged", *overrides, log_message=messages.append)

    def add_fake_duration(function, duration_s):
        def call_with_fake_duration(*arguments):
            clock.now += duration_s
            return function(*arguments)

        return call_with_fake_duration

    monkeypatch.setattr(loop, "time", clock)
    monkeypatch.setattr(loop.Trainer, "train_batch", add_fake_duration(loop.Trainer.train_batch, 1))
    monkeypatch.setattr(run.loop, "_validate_model", add_fake_duration(run.loop._validate_model, 5))
    run.loop.run_stages(time_limit_s)
    assert time_limit_s - 5 <= clock.now <= time_limit_s
    assert run.loop.history[-1]["position"] == 1
    assert messages[-1] == "Time limit reached: skipping stage everything."


@pytest.mark.heavy
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_packed_loss_equals_sum_of_unpacked_losses(create_run, architecture):
    from captiond_training.finetune.dataset import CaptionDataset, Sample
    from captiond_training.finetune.loss import compute_loss

    run = create_run(architecture, "lora")
    run.model.module.eval()
    dataset = CaptionDataset(run.model, run.splits.train, run.settings)
    digests = list(run.splits.train)
    caption_ids = [[9, 10, 11], [12, 13], [14, 15, 16, 17]]
    samples = [
        Sample(digests[0], caption_ids, ["Red disc.", "Soup.", "Red disc."]),
        Sample(digests[1], [[18, 19]], ["A"]),
    ]
    unpacked_totals = [
        compute_loss(dataset, [Sample(sample.digest, [token_ids])])[1]
        for sample in samples
        for token_ids in sample.caption_ids
    ]
    _, packed_totals = compute_loss(dataset, samples)
    assert packed_totals == pytest.approx(np.sum(unpacked_totals, 0), rel=0.004)

    weighted_loss, _ = compute_loss(dataset, samples, consensus_power=2)
    expected_loss = np.dot([1.5, 0, 1.5, 1], np.array(unpacked_totals)[:, 0])
    assert weighted_loss.item() == pytest.approx(expected_loss, rel=0.004)


@pytest.mark.heavy
def test_unsupported_model_or_output_is_rejected_before_training(small_model, shapes, tmp_path):
    command = ("finetune", "--captions", shapes / "captions.txt", "--images", shapes)
    result = run_command(*command, "--model", small_model("git"), "-o", tmp_path)
    assert "Only SmolVLM and ViT-GPT-2" in result.stderr
    base_model_directory = small_model("smolvlm")
    result = run_command(
        *command, "--model", base_model_directory, "-o", base_model_directory, "--overwrite"
    )
    assert "--output: Must differ from the base model" in result.stderr
    assert not list(tmp_path.iterdir())


@given(st.integers(1, 500), st.floats(0.01, 3), st.floats(3, 400))
def test_lr_schedule_completes_within_time_limit(total_steps, step_duration_s, time_limit_s):
    elapsed_s = 0
    lr_factors = []
    schedule = LrSchedule(total_steps)
    while schedule.progress < 1:
        lr_factors.append(schedule.get_lr_factor(warmup_fraction=0.06, final_factor=0.05))
        elapsed_s += step_duration_s
        schedule.record_step(duration_s=step_duration_s, remaining_s=time_limit_s - elapsed_s)
    assert schedule.step == total_steps or time_limit_s - 1.01 * step_duration_s <= elapsed_s
    assert elapsed_s <= time_limit_s * 1.001
    assert schedule.step <= total_steps
    assert all(0 < factor <= 1 for factor in lr_factors)
    if len(lr_factors) > 40:
        assert lr_factors[0] < 0.3
        assert max(lr_factors) > 0.95
        assert 0.05 <= lr_factors[-1] < 0.07


@given(st.lists(st.text("abc .", max_size=12), min_size=1, max_size=5), st.floats(0, 8))
def test_consensus_weights_are_positive_with_mean_one(captions, power):
    weights = rerank.compute_sample_weights(captions, power=power)
    assert np.mean(weights) == pytest.approx(1)
    assert min(weights) > 0
    if len(captions) < 3 or not power:
        assert weights == pytest.approx([1] * len(captions))


@given(st.integers(2, 900), st.none() | st.floats(1, 99))
def test_validation_and_test_splits_are_disjoint_and_nonempty(image_count, max_minutes):
    examples = {str(index): index for index in range(image_count)}
    splits = comparison.EvalSplits.from_examples(examples, max_minutes)
    assert splits.validation
    assert splits.test
    assert set(splits.validation.values()).isdisjoint(splits.test)
    assert bool(splits.get_warnings(train_image_count=999)) == (image_count < 74)


def test_summary_reports_regressions_and_improvements():
    intervals = {"BLEU-4": (-0.2, -0.1), "ROUGE-L": (-0.1, 0.1), "CIDEr-D": (0.1, 0.2)}
    changes = {
        name: Estimate(value=low, low=low, high=high) for name, (low, high) in intervals.items()
    }
    evaluation = SimpleNamespace(
        runs=[None, SimpleNamespace(differences=changes)],
        data=SimpleNamespace(scored_images=60),
    )
    assert comparison.format_summary(evaluation) == (
        "On 60 held-out images: Better in CIDEr-D. Worse in BLEU-4. No clear change in ROUGE-L."
    )
    evaluation.data.scored_images = 3
    assert comparison.format_summary(evaluation).startswith(
        "On 3 held-out images: No clear change in BLEU"
    )


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["lora.epochs=0"], "At least one stage must have epochs > 0"),
        (["decoder.epochs=1", "decoder.learning_rate=1e-4"], "lora cannot be combined"),
        (["lora.ranks=4"], "lora.ranks: Unknown key"),
    ],
)
def test_invalid_recipe_raises_error_with_cause(overrides, message):
    with pytest.raises(CaptiondError, match=message):
        load_recipe("lora", overrides)
