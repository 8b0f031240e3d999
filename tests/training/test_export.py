"""`captiond export` of a ViT-GPT-2: for the workers, for Transformers.js, and as a page."""

import json
import shutil
import tarfile

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

from captiond_core.inference.checkpoints.checkpoint import Checkpoint
from captiond_training.export.web import RUNTIME_PACKAGE, TEMPLATE_DIRECTORY, fetch_npm_package
from tests.support.sample_images import encode_image, load_photo
from tests.support.service import run_command
from tests.support.shapes_dataset import SHAPE_CLASSES, draw_shape
from tests.support.web_page import assert_page_matches_python, open_page

pytestmark = pytest.mark.heavy

TRANSFORMERS_JS_PACKAGE = "@huggingface/transformers@4.3.2"
TEST_IMAGES = [draw_shape(color, shape, "new") for color, shape in SHAPE_CLASSES]
EXPECTED_CAPTIONS = [f"A {color} {shape} on white." for color, shape in SHAPE_CLASSES]


@pytest.fixture(scope="module")
def tuned_model(small_model, shapes, tmp_path_factory, cache_dir):
    model_directory = tmp_path_factory.mktemp("tuned") / "model"
    learning_rates = {"decoder": 0.004, "upper_encoder": 0.002, "everything": 0.001}
    result = run_command(
        *("finetune", "--model", small_model("wide_vit_gpt2"), "--output", model_directory),
        *("--captions", shapes / "captions.txt", "--images", shapes),
        *(f"--set={stage}.learning_rate={rate}" for stage, rate in learning_rates.items()),
        *("--set=decoder.epochs=20", "--set=training.patience=20", "--set=training.batch_images=4"),
        cache_dir=cache_dir,
    )
    assert result.returncode == 0, result.stderr
    return model_directory


@pytest.fixture(scope="module")
def exported_model(tuned_model, shapes, tmp_path_factory):
    model_directory = tmp_path_factory.mktemp("exported") / "model"
    result = run_command(
        *("export", tuned_model, "-o", model_directory),
        *("--images", shapes, "--captions", shapes / "captions.txt"),
    )
    assert result.returncode == 0, result.stderr
    assert not (tuned_model / "onnx").exists()
    return model_directory


def test_export_passes_parity_and_is_served_without_torch(exported_model, create_service):
    parity_report = json.loads((exported_model / "export.json").read_text())
    assert parity_report["pictures"] == 40
    assert parity_report["equal_captions"] >= 0.95
    assert 0 < parity_report["logit_error"] < 0.1
    assert abs(parity_report["cider_change"]["value"]) < 0.05 * parity_report["cider"]["value"]

    service = create_service(model=exported_model, device="cpu").start()
    for options in ({}, {"beams": 3}):
        _, items = service.run_job(TEST_IMAGES, options=options)
        assert [item.caption for item in items] == EXPECTED_CAPTIONS
    memory_maps = service.get_worker_process("model").memory_maps()
    assert not [mapping for mapping in memory_maps if "torch" in mapping.path]


def test_untuned_model_is_exported_in_place(small_model, tmp_path):
    """The encoder and the decoder have equal hidden sizes, as in the published model."""
    model_directory = shutil.copytree(small_model("vit_gpt2"), tmp_path / "model")
    checkpoint = Checkpoint.from_directory(model_directory, name="")
    weights = {name: checkpoint.load_tensor(name).copy() for name in checkpoint.files_by_tensor}
    # Of the two tied weights, transformers stores wte and the hub's converter stores lm_head.
    weights["decoder.lm_head.weight"] = weights.pop("decoder.transformer.wte.weight")
    # As in GPT-2, the final norm has outlier channels that contribute little to the logits.
    outlier_channels = [3, 17]
    weights["decoder.transformer.ln_f.weight"][outlier_channels] = 17
    weights["decoder.transformer.ln_f.bias"][outlier_channels] = 400
    weights["decoder.lm_head.weight"][:, outlier_channels] *= 0.01
    save_file(weights, model_directory / "model.safetensors")
    result = run_command("export", model_directory)
    assert result.returncode == 0, result.stderr
    assert sorted(path.name for path in (model_directory / "onnx").iterdir()) == [
        "decoder_model_merged_quantized.onnx",
        "encoder_model_quantized.onnx",
    ]


def test_transformers_js_generates_expected_captions(exported_model, tmp_path, cache_dir):
    for package in (TRANSFORMERS_JS_PACKAGE, RUNTIME_PACKAGE):
        with tarfile.open(fetch_npm_package(package, cache_dir)) as archive:
            archive.extractall(tmp_path, filter="data")
    shutil.copytree(exported_model, tmp_path / "models/shapes")
    (tmp_path / "index.html").write_text("<title>Transformers.js</title>")
    for index, image_bytes in enumerate(TEST_IMAGES):
        (tmp_path / f"{index}.png").write_bytes(image_bytes)
    script = """async () => {
        const { env, pipeline } = await import("/package/dist/transformers.min.js");
        Object.assign(env, { allowLocalModels: true, allowRemoteModels: false });
        env.backends.onnx.wasm.wasmPaths = "/package/dist/";
        const captioner = await pipeline("image-to-text", "shapes", { dtype: "q8" });
        return captioner(["0.png", "1.png", "2.png", "3.png"], { max_new_tokens: 48 });
    }"""
    with open_page(tmp_path) as (page, _):
        assert [output["generated_text"] for [output] in page.evaluate(script)] == EXPECTED_CAPTIONS


@pytest.mark.parametrize("backend", ["WebAssembly", "WebGPU"])
def test_page_captions_match_python(tuned_model, exported_model, backend, tmp_path, cache_dir):
    result = run_command("export", tuned_model, "--web", tmp_path, cache_dir=cache_dir)
    assert result.returncode == 0, result.stderr
    assert_page_matches_python(tmp_path, exported_model, TEST_IMAGES, backend=backend)


def test_page_resampling_matches_pillow(tmp_path):
    shutil.copy(TEMPLATE_DIRECTORY / "pixels.js", tmp_path)
    image = load_photo("chelsea")
    (tmp_path / "a.png").write_bytes(encode_image(image))
    script = """async resample => {
        const { decodePixels } = await import("/pixels.js");
        const file = await (await fetch("a.png")).blob();
        return [...await decodePixels(file, { imageSize: 56, resample })];
    }"""
    with open_page(tmp_path) as (page, _):
        for filter_name in ("BILINEAR", "BICUBIC", "LANCZOS"):
            expected = np.asarray(image.resize((56, 56), Image.Resampling[filter_name])).ravel()
            assert np.abs(np.array(page.evaluate(script, filter_name)) - expected).max() <= 1


def test_invalid_export_is_rejected_without_modifying_files(tuned_model, tiny_model, tmp_path):
    assert "without an export" in run_command("export", tiny_model).stderr
    user_file_path = tmp_path / "index.html"
    user_file_path.write_text("user content")
    for flag in ("--web", "--output"):
        assert "contains other files" in run_command("export", tuned_model, flag, tmp_path).stderr
    result = run_command(
        "export", tuned_model, "--web", tmp_path / "new", "--runtime", user_file_path
    )
    assert "is not the archive" in result.stderr
    assert [path.read_text() for path in tmp_path.iterdir()] == ["user content"]
