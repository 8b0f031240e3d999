"""Tests that need a GPU. `test_parity.py` checks the same runners on the CPU."""

import re

import numpy as np
import pytest

from captiond_core.inference.captioner import Captioner
from captiond_core.inference.devices import selection
from captiond_core.settings import Settings
from tests.support.inference import build_model_input, caption_images
from tests.support.sample_images import make_noise_image
from tests.support.service import run_command
from tests.support.shapes_dataset import SHAPE_CLASSES, draw_shape

pytestmark = [
    pytest.mark.heavy,
    pytest.mark.skipif(not selection.has_driver(), reason="needs an NVIDIA GPU"),
]


def load_captioner(device, model):
    return Captioner.load(Settings(model=str(model), device=device))


def test_cuda_graph_captions_match_cpu_captions_in_float32(tiny_model, monkeypatch):
    import torch

    from captiond_core.inference.checkpoints.checkpoint import Checkpoint
    from captiond_core.inference.models.smolvlm.torch_runner import SmolVlmTorchRunner

    monkeypatch.setattr(torch, "bfloat16", torch.float32)
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    checkpoint = Checkpoint.from_directory(tiny_model, name="tiny")
    captioners = [
        Captioner(SmolVlmTorchRunner(checkpoint, device), Settings())
        for device in ("cuda:0", "cpu")
    ]
    cases = [
        (5, {"beams": 3}),
        (40, {}),
        (3, {"max_tokens": 90}),
        (9, {"effort": "high"}),
        (1, {}),
    ]
    for image_count, options in cases * 2:
        encoded_images = list(map(make_noise_image, range(image_count)))
        actual, expected = (
            [result.caption.text for result in caption_images(captioner, encoded_images, **options)]
            for captioner in captioners
        )
        assert actual == expected


@pytest.mark.parametrize(
    "architecture",
    ["smolvlm", "large_smolvlm", "vit_gpt2", "blip", "git", "llava", "qwen_vl", "qwen3_vl"],
)
def test_half_precision_logprobs_are_close_to_cpu_logprobs(architecture, small_model, photos):
    def compute_logprobs(device):
        runner = load_captioner(device, small_model(architecture)).runner
        inputs = [build_model_input(runner, image_bytes) for image_bytes in photos.values()]
        batch, _ = runner.prefill(inputs, max_steps=2, max_sequences=5)
        batch.reorder_cache([3, 0, 1, 1, 2])
        batch.decode_step([10, 11, 12, 13, 14])
        return [dict(zip(*row, strict=True)) for row in batch.decode_step([15] * 5)]

    errors = [
        abs(actual[token_id] - expected[token_id])
        for actual, expected in zip(compute_logprobs("cuda"), compute_logprobs("cpu"), strict=True)
        for token_id in list(expected)[:3]
    ]
    assert np.mean(errors) < 0.15


def test_all_images_are_captioned_when_gpu_runs_out_of_memory(small_model):
    import torch

    captioner = load_captioner("cuda", small_model("large_smolvlm"))
    encoded_images = list(map(make_noise_image, range(128)))
    options = {"beams": 4, "max_tokens": 400}
    caption_images(captioner, encoded_images[:1], **options)
    limit_bytes = torch.cuda.memory_reserved() + 100 * 2**20
    torch.cuda.set_per_process_memory_fraction(limit_bytes / torch.cuda.mem_get_info()[1])
    try:
        results = caption_images(captioner, encoded_images, **options)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert captioner.backend.scheduler.memory_fraction < 1
    assert all(result.caption.text for result in results)


@pytest.mark.parametrize(
    ("architecture", "recipe_flags"),
    [
        ("smolvlm", ["--set=lora.epochs=30", "--set=lora.learning_rate=0.004"]),
        ("wide_vit_gpt2", ["--set=decoder.epochs=30", "--set=decoder.learning_rate=0.002"]),
    ],
)
def test_model_is_finetuned_and_served_on_gpu(
    architecture, recipe_flags, small_model, shapes, create_service, tmp_path
):
    output_directory = tmp_path / "finetuned"
    process = run_command(
        *("finetune", "--captions", shapes / "captions.txt", "--images", shapes, "--device=cuda"),
        *("--model", small_model(architecture), "--output", output_directory),
        *(*recipe_flags, "--set=training.patience=30"),
        cache_dir=tmp_path,
    )
    assert process.returncode == 0, process.stderr
    service = create_service(model=output_directory, device="cuda").start()
    job, items = service.run_job(
        [draw_shape(*shape_class, seed) for seed in range(40) for shape_class in SHAPE_CLASSES]
    )
    assert (job.counts.succeeded, service.client.models()[0].devices) == (len(items), ["cuda:0"])
    color_matches = [
        bool(re.search(color, item.caption, re.IGNORECASE))
        for (color, _), item in zip(SHAPE_CLASSES * 40, items, strict=True)
    ]
    assert np.mean(color_matches) > 0.9
    assert "Traceback" not in service.read_log()
