"""`captiond evaluate`, its library interface and its metrics."""

import io
import json
import shutil

import numpy as np
import pytest
from bs4 import BeautifulSoup
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocoevalcap.bleu.bleu import Bleu
from scipy import stats

from captiond_core.settings import DEFAULT_MODEL, Settings
from captiond_training.evaluation import bootstrap
from captiond_training.evaluation.evaluator import run_evaluation
from captiond_training.evaluation.metrics import CaptionScorer
from captiond_training.evaluation.report import Evaluation
from captiond_training.evaluation.text_stats import split_words
from tests.support.service import run_command

REFERENCES = {
    "cat": ["A tabby cat looks at the camera.", "A cat with green eyes."],
    "coffee": ["A cup of coffee on a saucer.", "An espresso with a spoon on a table."],
    "woman": ["A woman in an orange space suit.", "An astronaut is smiling."],
    "camera": ["A man with a camera on a tripod.", "A photographer in a field."],
}
SENTENCES = st.lists(st.sampled_from("abcd"), min_size=1, max_size=9).map(" ".join)


@pytest.fixture
def dataset_paths(tmp_path, photos):
    """A captions file and an images directory, with one corrupt and one missing image."""
    images_directory = tmp_path / "images"
    images_directory.mkdir()
    for name, image_bytes in photos.items():
        (images_directory / f"{name}.jpg").write_bytes(image_bytes)
    (images_directory / "corrupt.jpg").write_bytes(photos["cat"][:500])
    references = {f"{name}.jpg": texts for name, texts in REFERENCES.items()}
    references |= {"corrupt.jpg": ["Half a cat."], "missing.jpg": ["Nothing."]}
    captions_path = tmp_path / "captions.json"
    captions_path.write_text(json.dumps(references))
    return captions_path, images_directory


@pytest.fixture
def run_evaluate(tmp_path, dataset_paths, cache_dir):
    captions_path, images_directory = dataset_paths
    output_directory = tmp_path / "output"

    def run_evaluate(*flags, **predictions_by_name):
        """Run the command. On success, attach its parsed output files to the result."""
        for name, predictions in predictions_by_name.items():
            (tmp_path / name).write_text(json.dumps(predictions))
            flags += ("--predictions", tmp_path / name)
        result = run_command(
            *("evaluate", "--captions", captions_path, "--images", images_directory),
            *("-o", output_directory, *flags),
            cache_dir=cache_dir,
        )
        if result.returncode == 0:
            result.metrics = json.loads((output_directory / "metrics.json").read_text())
            lines = (output_directory / "predictions.jsonl").read_text().splitlines()
            result.rows = list(map(json.loads, lines))
            result.page = BeautifulSoup((output_directory / "report.html").read_text(), "lxml")
        return result

    return run_evaluate


@pytest.fixture
def no_java(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


@pytest.mark.usefixtures("no_java")
def test_models_are_compared_on_images_captioned_by_all(run_evaluate, tiny_model):
    result = run_evaluate("--model", DEFAULT_MODEL, "--model", tiny_model, "--max-tokens", 30)
    default_run, tiny_run = result.metrics["runs"]

    assert default_run["metrics"]["CIDEr-D"]["value"] > 0.5
    assert tiny_run["metrics"]["CIDEr-D"]["value"] < 0.5
    assert tiny_run["lead_over_first"]["BLEU-1"]["high"] < 0
    assert default_run["made_by"]["model"] == DEFAULT_MODEL
    assert default_run["made_by"]["options"]["max_tokens"] == 30
    assert default_run["made_by"]["revision"] != tiny_run["made_by"]["revision"]
    assert 0 < default_run["latency"]["p50_ms"] <= default_run["latency"]["p95_ms"]
    dataset_info = result.metrics["data"]
    assert (dataset_info["scored_images"], dataset_info["references_per_image"]) == (4, 2)
    assert sorted(dataset_info["left_out"]) == ["corrupt.jpg", "missing.jpg"]
    assert [row["model"] for row in result.rows] == [DEFAULT_MODEL] * 4 + [str(tiny_model)] * 4
    assert "BLEU-4" in result.stdout
    assert "METEOR" not in result.stdout
    assert "it needs Java" in result.stderr


@pytest.mark.usefixtures("no_java")
def test_run_evaluation_returns_report_without_printing(
    dataset_paths, tiny_model, cache_dir, tmp_path, capsys
):
    predictions_path = tmp_path / "predictions.json"
    predictions_path.write_text(json.dumps({name: texts[0] for name, texts in REFERENCES.items()}))
    evaluation = run_evaluation(
        *dataset_paths,
        tmp_path / "output",
        settings=Settings(cache_dir=cache_dir),
        models=[str(tiny_model)],
        prediction_files=[predictions_path],
        limit=3,
    )

    assert [run.name for run in evaluation.runs] == [str(tiny_model), str(predictions_path)]
    assert evaluation.runs[1].metrics["BLEU-4"].value == 1
    assert (evaluation.data.limit, evaluation.data.scored_images) == (3, 3)
    metrics_json = (tmp_path / "output/metrics.json").read_text()
    assert Evaluation.model_validate_json(metrics_json) == evaluation
    assert "BLEU" not in capsys.readouterr().out


@pytest.mark.usefixtures("no_java")
def test_report_flags_escapes_and_sorts_predictions_by_score(run_evaluate):
    markup = "<script>alert(1)</script> espresso"
    result = run_evaluate(
        predictions={
            "cat": REFERENCES["cat"][0],
            "coffee": markup,
            "woman": "",
            "camera": "a man a man a man with a tripod",
        }
    )

    assert {row["file_name"]: row["flags"] for row in result.rows} == {
        "cat.jpg": [],
        "coffee.jpg": [],
        "woman.jpg": ["empty"],
        "camera.jpg": ["repetitive"],
    }
    file_names = [element.text for element in result.page.select("figcaption")]
    assert file_names == ["woman.jpg", "coffee.jpg", "camera.jpg", "cat.jpg"]
    assert len(result.page.select("img[src^='data:image/jpeg;base64,/9j']")) == 4
    assert markup in result.page.text
    assert not result.page.select("script")
    text_stats = result.metrics["runs"][0]["text"]
    assert text_stats["unique_captions"] == 1
    assert text_stats["empty"] == 0.25
    assert text_stats["mean_words"] == 5.25
    assert text_stats["distinct_1"] == round(14 / 21, 4)


@pytest.mark.usefixtures("no_java")
def test_references_with_unescaped_quotes_in_legacy_encoding_are_scored(run_evaluate, tmp_path):
    references = {"cat": '"Рыжий кот', "coffee": 'Чашка 5"'}
    lines = (f"{name}.jpg\t{text}\n" for name, text in references.items())
    (tmp_path / "captions.json").write_bytes("".join(lines).encode("koi8-r"))
    result = run_evaluate("--encoding", "koi8-r", predictions=dict.fromkeys(references, "Кот"))
    assert {text for row in result.rows for text in row["references"]} == {*references.values()}


def test_evaluate_rejects_overwritten_input_unused_options_and_duplicates(run_evaluate, tmp_path):
    previous_output_path = tmp_path / "output/predictions.jsonl"
    previous_output_path.parent.mkdir()
    previous_output_path.write_text('{"cat": "A cat."}')
    assert "would overwrite" in run_evaluate("--predictions", previous_output_path).stderr
    result = run_evaluate("--effort", "high", predictions={"cat": "A cat."})
    assert "options require --model" in result.stderr
    result = run_evaluate(predictions={"cat": ["A cat.", "A pet."]})
    assert "several captions for cat" in result.stderr


@pytest.mark.heavy
def test_meteor_and_clip_score_are_computed_when_available(run_evaluate, small_model, photos):
    import torch
    from PIL import Image
    from transformers import AutoProcessor, CLIPModel

    assert shutil.which("java")
    clip_directory = small_model("clip")
    result = run_evaluate(
        *("--clip-model", clip_directory),
        correct={name: texts[0] for name, texts in REFERENCES.items()},
        incorrect=dict.fromkeys(REFERENCES, "") | {"cat": "Zebra"},
    )

    assert [run["metrics"]["METEOR"]["value"] for run in result.metrics["runs"]] == [1, 0]
    model = CLIPModel.from_pretrained(clip_directory)
    processor = AutoProcessor.from_pretrained(clip_directory)
    for row in result.rows:
        image = Image.open(io.BytesIO(photos[row["file_name"].removesuffix(".jpg")]))
        inputs = processor(
            images=image, text=f"A photo depicts {row['caption']}", return_tensors="pt"
        )
        with torch.inference_mode():
            cosine = float(model(**inputs).logits_per_image / model.logit_scale.exp())
        assert row["scores"]["CLIPScore"] == pytest.approx(2.5 * max(cosine, 0), abs=0.001)
    assert any(row["scores"]["CLIPScore"] for row in result.rows)


@settings(max_examples=20)
@given(
    st.lists(
        st.tuples(SENTENCES, st.lists(SENTENCES, min_size=1, max_size=3)), min_size=2, max_size=6
    )
)
def test_resampled_bleu_matches_pycocoevalcap_on_resampled_images(cases):
    captions, references = zip(*cases, strict=True)
    results = CaptionScorer(references, with_meteor=False).compute_metrics(captions)
    resample_indices = bootstrap.bootstrap_statistic(lambda indices: indices, len(cases))[0]
    expected, _ = Bleu(4).compute_score(
        dict(enumerate(references[index] for index in resample_indices)),
        dict(enumerate([captions[index]] for index in resample_indices)),
        verbose=0,
    )
    actual = [results[f"BLEU-{order}"].resampled[0] for order in (1, 2, 3, 4)]
    assert actual == pytest.approx(expected, abs=1e-6)


def test_interval_matches_standard_error_and_narrows_when_paired():
    rng = np.random.default_rng(1)
    scores = rng.normal(1, 0.5, 400)
    baseline = bootstrap.MetricResult.from_image_scores(scores)
    candidate = bootstrap.MetricResult.from_image_scores(scores + rng.normal(0.02, 0.05, 400))
    estimate = baseline.to_estimate()
    assert estimate.high - estimate.low == pytest.approx(2 * 1.96 * 0.5 / 20, rel=0.15)
    difference = candidate.compute_paired_difference(baseline)
    assert 0.01 < difference.low < difference.high < 0.03


@settings(max_examples=20)
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), min_size=2, max_size=20))
def test_rank_correlation_matches_scipy_spearman(pairs):
    x_values, y_values = zip(*pairs, strict=True)
    actual = bootstrap.compute_rank_correlation(x_values, y_values)
    if len(set(x_values)) == 1 or len(set(y_values)) == 1:
        assert actual is None
    else:
        assert actual.value == pytest.approx(
            stats.spearmanr(x_values, y_values).statistic, abs=1e-4
        )


def test_split_words_handles_latin_han_and_devanagari():
    expected = ["a", "café", "s", "2", "dogs", "t", "shirt"]
    assert split_words("A café's 2 DOGS,  T-shirt.") == expected
    assert split_words("一只猫 ok। बिल्ली") == ["一", "只", "猫", "ok", "बिल्ली"]
