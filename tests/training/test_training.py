"""`captiond train` and `captiond export`, on the shapes dataset."""

import csv
import io
import json
import re
import shutil
import subprocess
import sys
from functools import cache

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from captiond_core.errors import CaptiondError
from captiond_core.inference.models.encoder_decoder.vocabulary import UNKNOWN_TOKEN_ID, Vocabulary
from captiond_core.settings import Settings
from captiond_training.data.errors import DatasetError
from captiond_training.data.splits import DatasetSpec, build_splits
from captiond_training.train.recipe import BUILT_IN_RECIPES, load_recipe
from tests.support.service import CAPTIOND_PATH, build_environment, run_command, wait_until
from tests.support.shapes_dataset import SHAPE_CLASSES, draw_shape
from tests.support.web_page import assert_page_matches_python

FAST_OVERRIDES = {
    "encoder.image_size": 112,
    "training.batch_images": 8,
    "training.epochs": 12,
    "training.patience": 12,
    "training.validation_share": 0.2,
}


def build_train_command(recipe_name, shapes_directory, output_directory, *flags, **overrides):
    set_flags = (f"--set={key}={value}" for key, value in (FAST_OVERRIDES | overrides).items())
    dataset_flags = ("--captions", shapes_directory / "captions.txt", "--images", shapes_directory)
    arguments = (
        "train",
        recipe_name,
        *dataset_flags,
        "--output",
        output_directory,
        *set_flags,
        *flags,
    )
    return list(map(str, arguments))


def build_int8_flags(recipe_name, shapes_directory):
    return ["--int8", "--images", shapes_directory] if recipe_name == "compact" else []


def read_history(model_directory):
    with (model_directory / "history.csv").open() as file:
        return list(csv.DictReader(file))


def build_group_mark(recipe_name):
    """Return a mark that schedules all tests of one trained model on one xdist worker."""
    return pytest.mark.xdist_group(recipe_name)


@pytest.fixture(scope="module")
def cache_dir(tmp_path_factory):
    """Separate from the session's cache, because a test checks that no feature file changes."""
    return tmp_path_factory.mktemp("cache")


@pytest.fixture(scope="module")
def inception_weights(tmp_path_factory):
    """Seeded weights with He initialization, so that activations do not vanish with depth."""
    path = tmp_path_factory.mktemp("inception") / "seeded.weights.h5"
    script = f"""
from captiond_core.inference.models.encoder_decoder.framework import keras
keras.utils.set_random_seed(0)
model = keras.applications.InceptionV3(include_top=False, weights=None)
for weight in model.weights:
    if weight.ndim == 4:
        weight.assign(keras.initializers.HeNormal()(weight.shape))
model.save_weights({str(path)!r})
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    return path


@pytest.fixture(scope="module")
def get_trained_model(shapes, tmp_path_factory, cache_dir, request):
    @cache
    def get_trained_model(recipe):
        model_directory = tmp_path_factory.mktemp("trained") / recipe
        command = build_train_command(recipe, shapes, model_directory)
        if recipe.startswith("inception"):
            command += ["--encoder-weights", request.getfixturevalue("inception_weights")]
        result = run_command(*command, cache_dir=cache_dir)
        assert result.returncode == 0, result.stderr
        startup_log, _, _ = result.stderr.partition("Epoch 1 of")
        assert "missing.png: Not found in the images directory" in startup_log
        assert "corrupt.png: The PNG file is corrupt" in startup_log
        return model_directory

    return get_trained_model


@pytest.fixture(scope="module")
def get_exported_model(get_trained_model, shapes, tmp_path_factory):
    @cache
    def get_exported_model(recipe):
        model_directory = tmp_path_factory.mktemp("exported") / recipe
        if recipe == "resnet-lstm":  # covers --output; the other recipes are exported in place
            result = run_command("export", get_trained_model(recipe), "--output", model_directory)
        else:
            shutil.copytree(get_trained_model(recipe), model_directory)
            result = run_command("export", model_directory, *build_int8_flags(recipe, shapes))
        assert result.returncode == 0, result.stderr
        assert json.loads(result.stdout)["equal_captions"] >= 0.9
        return model_directory

    return get_exported_model


def measure_accuracy(service):
    """Return the fraction of colors and shapes that `service` predicts on held-out images."""
    _, items = service.run_job([draw_shape(color, shape, "new") for color, shape in SHAPE_CLASSES])
    assert all(re.fullmatch(r"A \w+ \w+ on white\.", item.caption) for item in items)
    label_matches = [
        label in item.caption
        for labels, item in zip(SHAPE_CLASSES, items, strict=True)
        for label in labels
    ]
    return sum(label_matches) / len(label_matches)


@pytest.mark.heavy
@pytest.mark.parametrize(
    "recipe", [pytest.param(name, marks=build_group_mark(name)) for name in BUILT_IN_RECIPES]
)
def test_recipe_trains_exports_and_is_served_without_tensorflow(
    recipe, get_exported_model, create_service
):
    service = create_service(model=get_exported_model(recipe), device="cpu").start()
    # Inception has random weights in this test, so its features mainly encode color.
    assert measure_accuracy(service) >= (0.75 if recipe.startswith("inception") else 1)
    precision = "int8" if recipe == "compact" else "fp32"
    assert service.client.models()[0].recipe.startswith(f"onnx-{precision}")
    memory_maps = service.get_worker_process("model").memory_maps()
    assert not [mapping for mapping in memory_maps if "tensorflow" in mapping.path]


@pytest.mark.heavy
@pytest.mark.parametrize(
    ("recipe", "backend"),
    [
        pytest.param("compact", "WebGPU", marks=build_group_mark("compact")),
        pytest.param("resnet-lstm", "WebAssembly", marks=build_group_mark("resnet-lstm")),
    ],
)
def test_page_captions_match_python(
    recipe, backend, get_trained_model, get_exported_model, shapes, tmp_path, cache_dir
):
    flags = (*build_int8_flags(recipe, shapes), "--web", tmp_path)
    result = run_command("export", get_trained_model(recipe), *flags, cache_dir=cache_dir)
    assert result.returncode == 0, result.stderr
    images = [draw_shape(color, shape, "new") for color, shape in SHAPE_CLASSES[1:3]]
    assert_page_matches_python(tmp_path, get_exported_model(recipe), images, backend=backend)


@pytest.mark.heavy
@build_group_mark("compact")
def test_unexported_model_is_served_on_tensorflow(get_trained_model, create_service):
    model_directory = get_trained_model("compact")
    service = create_service(model=model_directory).start()
    assert measure_accuracy(service) == 1
    assert service.client.models()[0].recipe.startswith("tensorflow")
    image = draw_shape("red", "circle", "new")
    assert service.client.caption(image, options={}).decode_strategy == "beam"
    assert service.client.caption(image, options={"beams": 1}).decode_strategy == "greedy"
    assert "32 images with" in (model_directory / "README.md").read_text()
    assert Image.open(io.BytesIO((model_directory / "history.png").read_bytes())).width > 500


@pytest.mark.heavy
@build_group_mark("compact")
def test_killed_run_resumes_and_matches_uninterrupted_run(
    get_trained_model, shapes, tmp_path, cache_dir
):
    def read_feature_mtimes():
        return {path: path.stat().st_mtime_ns for path in cache_dir.glob("features/*/*")}

    expected_history = read_history(get_trained_model("compact"))
    initial_mtimes = read_feature_mtimes()
    model_directory = tmp_path / "model"
    command = build_train_command("compact", shapes, model_directory)
    environment = build_environment(cache_dir=cache_dir)
    with subprocess.Popen([CAPTIOND_PATH, *command], env=environment) as process:
        wait_until((model_directory / "history.csv").exists, timeout_s=300)
        process.kill()
    assert not (model_directory / "config.json").exists()
    result = run_command(*command, "--seed=1", cache_dir=cache_dir)
    assert "another recipe or dataset" in result.stderr

    assert "Resuming after epoch" in run_command(*command, cache_dir=cache_dir).stderr
    for actual, expected in zip(read_history(model_directory), expected_history, strict=True):
        expected_loss = float(expected["train_loss"])
        assert float(actual["train_loss"]) == pytest.approx(expected_loss, abs=0.002)
    assert read_feature_mtimes() == initial_mtimes
    assert "--overwrite to replace" in run_command(*command).stderr


@pytest.mark.heavy
def test_training_applies_early_stopping_and_augmentation_views(shapes, tmp_path):
    overrides = {
        "training.learning_rate": 1e-12,
        "training.patience": 2,
        "training.views": 3,
        "training.subsample": 0.25,
    }
    command = build_train_command("compact", shapes, tmp_path / "model", **overrides)
    result = run_command(*command, cache_dir=tmp_path / "cache")
    assert len(read_history(tmp_path / "model")) == 3
    assert "Saved epoch 1 to" in result.stderr
    feature_file_contents = [path.read_bytes() for path in tmp_path.glob("cache/features/*/*")]
    assert len(feature_file_contents) == 8 * 3 + 8
    assert len(set(feature_file_contents)) > 8 * 2 + 8  # a centered shape equals its mirrored view


@pytest.mark.heavy
@build_group_mark("compact")
def test_best_epoch_is_saved_when_validation_score_declines(shapes, tmp_path, cache_dir):
    """The two validation images have swapped captions, so CIDEr-D decreases in training."""
    captions_text = (shapes / "captions.txt").read_text()
    captions_text = captions_text.replace("0.png,A red circle", "0.png,A  blue triangle")
    captions_text = captions_text.replace("0.png,A blue triangle", "0.png,A red circle")
    (tmp_path / "captions.txt").write_text(captions_text)
    (tmp_path / "dev.txt").write_text("red-circle-0.png\nblue-triangle-0.png")
    flags = ("--captions", tmp_path / "captions.txt", "--val-split", tmp_path / "dev.txt")
    command = build_train_command("compact", shapes, tmp_path / "model", *flags)
    result = run_command(*command, cache_dir=cache_dir)
    cider_scores = [float(row["validation_cider"]) for row in read_history(tmp_path / "model")]
    greedy_cider = float(re.search(r"CIDEr-D +([\d.]+)", result.stdout)[1])
    assert greedy_cider == pytest.approx(max(cider_scores), abs=0.001)
    assert max(cider_scores) > cider_scores[-1] + 0.1


@pytest.mark.heavy
def test_train_rejects_invalid_encoder_weights_and_nonempty_output(shapes, tmp_path):
    weights_path = tmp_path / "invalid.h5"
    weights_path.write_bytes(b"no weights")
    command = build_train_command("inception-transformer", shapes, tmp_path / "model")
    result = run_command(*command, "--encoder-weights", weights_path)
    assert result.returncode == 1
    assert "could not be loaded" in result.stderr
    command = build_train_command("compact", shapes, shapes, "--overwrite")
    assert "contains other files" in run_command(*command).stderr


@pytest.mark.heavy
@build_group_mark("compact")
def test_overlay_renders_attention_tile_per_word(
    get_trained_model, tiny_model, tmp_path, cache_dir
):
    image_path = tmp_path / "a.png"
    image_path.write_bytes(draw_shape("red", "circle", "new"))
    command = ("overlay", image_path, "--attention", "-o", tmp_path / "output", "--model")
    assert "Transformer recipe" in run_command(*command, tiny_model, cache_dir=cache_dir).stderr
    assert run_command(*command, get_trained_model("compact")).returncode == 0
    with Image.open(tmp_path / "output/a.png") as overlay:
        assert overlay.size == (512, 256)
        tiles = [
            overlay.crop((left, top, left + 128, top + 90)).tobytes()
            for top in range(0, 256, 128)
            for left in range(0, 512, 128)
        ]
    assert len(set(tiles[:6])) == 6
    assert set(tiles[6]) == {255}


def build_shapes_splits(directory, *, seed=0, **split_names):
    spec = DatasetSpec(directory / "captions.txt", directory, **split_names)
    return build_splits(spec, validation_share=0.25, subsample=1, seed=seed, settings=Settings())


def test_split_merges_duplicate_files_and_is_deterministic_per_seed(shapes, tmp_path):
    directory = shutil.copytree(shapes, tmp_path / "shapes")
    with (directory / "captions.txt").open("a") as captions_file:
        for path in shapes.glob("*-*.png"):
            shutil.copy(path, directory / f"copy-{path.name}")
            captions_file.write(f"\ncopy-{path.name},A copy")
    splits = build_shapes_splits(directory, seed=0)
    assert (len(splits.train), len(splits.validation)) == (30, 10)
    assert splits == build_shapes_splits(directory, seed=0)
    assert splits.train.keys().isdisjoint(splits.validation)
    assert splits.validation.keys() != build_shapes_splits(directory, seed=1).validation.keys()
    assert all(example.references[-1] == "A copy" for example in splits.train.values())
    assert sorted(splits.exclusions) == ["corrupt.png", "missing.png"]


def test_overlapping_split_files_are_rejected(shapes, tmp_path):
    split_path = tmp_path / "dev.txt"
    split_path.write_text("red-circle-0.png\nblue-circle-1.png\n")
    assert len(build_shapes_splits(shapes, validation_split=str(split_path)).train) == 38
    with pytest.raises(DatasetError, match="is in both splits"):
        build_shapes_splits(shapes, train_split=str(split_path), validation_split=str(split_path))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("training.epoch=3", "training.epoch: Unknown key"),
        ("training.epochs=0", "training.epochs: Input should be greater"),
        ("decoder.width=250", "width should be a multiple of heads"),
        ("decoder.units=9", "decoder.units: Unknown key"),
        ("encoder.image_size=200", "a multiple of 56"),
        ("encoder.kind=vgg", "encoder.kind: Input should be"),
        ("epochs", "must be SECTION.KEY=VALUE"),
    ],
)
def test_invalid_override_raises_error_that_names_key(override, message):
    with pytest.raises(CaptiondError, match=message):
        load_recipe("compact", [override])


def test_recipe_file_accepts_overrides_and_rejects_duplicate_keys(tmp_path):
    recipe_yaml = BUILT_IN_RECIPES["compact"].read_text()
    path = tmp_path / "custom.yaml"
    path.write_text(recipe_yaml, "utf-16")
    assert load_recipe(str(path), ["training.learning_rate=1e-4"]).training.learning_rate == 0.0001
    path.write_text(f"{recipe_yaml}encoder: {{}}\n")
    with pytest.raises(CaptiondError, match="duplicate key encoder"):
        load_recipe(str(path))


def test_vocabulary_preserves_compound_words_and_maps_rare_words_to_unknown():
    vocabulary = Vocabulary.from_captions(
        ["A dog\u2019s T-shirt, size 3.5. 一只猫"] * 2 + ["Rare"], min_count=2, max_size=99
    )
    token_ids = vocabulary.tokenize("A DOG's t-shirt (size 3.5) 一只猫")
    assert vocabulary.detokenize(token_ids) == " a dog's t-shirt size 3.5一只猫"
    assert vocabulary.tokenize("rare <end>") == [UNKNOWN_TOKEN_ID, UNKNOWN_TOKEN_ID]


@given(st.lists(st.text(), min_size=1, max_size=4))
def test_vocabulary_tokenizes_identically_after_save_and_load(tmp_path_factory, captions):
    vocabulary = Vocabulary.from_captions(captions, min_count=1, max_size=9999)
    path = tmp_path_factory.getbasetemp() / "vocabulary"
    vocabulary.save(path)
    for caption in captions:
        assert Vocabulary.load(path).tokenize(caption) == vocabulary.tokenize(caption)
        assert UNKNOWN_TOKEN_ID not in vocabulary.tokenize(caption)
