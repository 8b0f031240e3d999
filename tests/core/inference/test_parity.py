"""Compares each runner with transformers. The GPU runner runs on the CPU here."""

import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from captiond_core.errors import CaptiondError
from captiond_core.inference.captioner import Captioner
from captiond_core.inference.checkpoints.hub import find_checkpoint
from captiond_core.inference.devices.cpu import detect_cpu_class
from captiond_core.inference.models.smolvlm.onnx_runner import SmolVlmOnnxRunner
from captiond_core.inference.onnx.build_config import BuildConfig
from captiond_core.inference.prompts import CAPTION_PROMPT
from captiond_core.schemas.options import Options
from captiond_core.settings import DEFAULT_MODEL, Settings
from tests.support.inference import build_model_input, caption_images
from tests.support.sample_images import encode_image, load_photo, make_noise_image

pytestmark = pytest.mark.heavy

IMAGE_ONLY_MODELS = ["vit_gpt2", "blip", "git"]
CHAT_MODELS = ["llava", "qwen_vl", "qwen3_vl"]


@pytest.fixture(scope="module")
def settings(cache_dir):
    return Settings(cache_dir=cache_dir)


def load_captioner(model, settings):
    return Captioner.load(settings.model_copy(update={"model": str(model)}))


def create_smolvlm_runner(runtime, model, settings, *, thread_count=2):
    from captiond_core.inference.models.smolvlm.torch_runner import SmolVlmTorchRunner

    checkpoint = find_checkpoint(str(model), settings)
    if runtime == "torch":
        return SmolVlmTorchRunner(checkpoint, "cpu")
    build_config = BuildConfig(cpu=detect_cpu_class(), int8=False)
    return SmolVlmOnnxRunner(
        checkpoint,
        build_config=build_config,
        cache_dir=settings.cache_dir,
        thread_count=thread_count,
    )


def iter_forced_rows(runner, inputs, steps):
    """Yield (input, generated token ids, top logprobs) for each row after prefill and each step.

    A step is the `reorder_cache` indices followed by the `decode_step` token ids.
    """
    max_sequences = max(len(indices) for indices, _ in steps)
    batch, logprobs = runner.prefill(inputs, max_steps=len(steps), max_sequences=max_sequences)
    histories = [[] for _ in inputs]
    yield from zip(inputs, histories, logprobs, strict=True)
    for indices, token_ids in steps:
        batch.reorder_cache(indices)
        inputs = [inputs[index] for index in indices]
        histories = [
            [*histories[index], token_id]
            for index, token_id in zip(indices, token_ids, strict=True)
        ]
        yield from zip(inputs, histories, batch.decode_step(token_ids), strict=True)


def get_normalized_tiles(runner, image):
    return np.stack(runner.processor.split_into_tiles(image)).transpose(0, 3, 1, 2) / 127.5 - 1


@pytest.mark.parametrize("runtime", ["onnx", "torch"])
@pytest.mark.parametrize("size", ["published", "large_smolvlm"])
def test_smolvlm_logprobs_match_transformers(runtime, size, small_model, photos, settings):
    import torch
    from transformers import AutoModelForImageTextToText

    model_name = DEFAULT_MODEL if size == "published" else small_model(size)
    runner = create_smolvlm_runner(runtime, model_name, settings)
    model = AutoModelForImageTextToText.from_pretrained(model_name, dtype=torch.float32)
    cat_input = build_model_input(runner, photos["cat"])
    inputs = [
        cat_input,
        cat_input._replace(uses_alternate_prompt=True),
        build_model_input(runner, photos["coffee"], prompt="What is it?"),
    ]
    steps = [([0, 1, 2, 2, 0], [70, 71, 72, 73, 74]), ([4, 3, 2, 1], [75, 76, 77, 78]), ([2], [79])]

    @cache
    def encode_reference_image(image):
        tiles = torch.tensor(get_normalized_tiles(runner, image), dtype=torch.float32)
        return torch.cat(list(model.get_image_features(tiles[None]).pooler_output)).flatten(0, -2)

    rows = list(iter_forced_rows(runner, inputs, steps))
    with torch.inference_mode():
        for model_input, history, top_logprobs in rows:
            input_ids = torch.tensor([runner.processor.build_prompt(model_input) + history])
            embeddings = model.get_input_embeddings()(input_ids)
            image_token_mask = input_ids == model.config.image_token_id
            embeddings[image_token_mask] = encode_reference_image(model_input.image)
            logits = model(inputs_embeds=embeddings).logits[0, -1]
            actual = {
                token_id: logprob
                for token_id, logprob in zip(*top_logprobs, strict=True)
                if logprob > -np.inf
            }
            first_token_ids = runner.processor.get_allowed_first_token_ids(model_input)
            is_restricted = first_token_ids and not history
            allowed_logits = logits[sorted(set(first_token_ids))] if is_restricted else logits
            expected = logits[list(actual)] - allowed_logits.logsumexp(0)
            np.testing.assert_allclose(list(actual.values()), expected, atol=0.01)


@pytest.mark.parametrize("thread_count", [1, 2, 3])
def test_concurrent_image_encoding_matches_serial_encoding(thread_count, tiny_model, settings):
    runner = create_smolvlm_runner("onnx", tiny_model, settings, thread_count=thread_count)
    images = [build_model_input(runner, make_noise_image(seed)).image for seed in range(5)]
    expected = [runner.encode_images([image])[0] for image in images]
    np.testing.assert_array_equal(runner.encode_images(images), expected)


@pytest.mark.parametrize(("detail", "size"), [("low", (512, 512)), ("high", (1536, 1024))])
def test_smolvlm_inputs_match_transformers_processor(detail, size, settings):
    from transformers import AutoProcessor

    runner = Captioner.load(settings).runner
    image_bytes = encode_image(load_photo("coffee").resize(size))
    model_input = build_model_input(runner, image_bytes, detail=detail)
    processor = AutoProcessor.from_pretrained(
        DEFAULT_MODEL, do_image_splitting=detail == "high", size={"longest_edge": size[0]}
    )
    content = [{"type": "image"}, {"type": "text", "text": CAPTION_PROMPT}]
    chat = [{"role": "user", "content": content}]
    text = processor.apply_chat_template(chat, add_generation_prompt=True)
    expected = processor(text=[text], images=[[model_input.image.image]], return_tensors="np")

    assert runner.processor.build_prompt(model_input) == expected["input_ids"][0].tolist()
    tiles = get_normalized_tiles(runner, model_input.image)
    np.testing.assert_allclose(tiles, expected["pixel_values"][0], atol=0.02)


def test_smolvlm_500m_captions_photos_in_int8(settings, photos):
    captioner = load_captioner("HuggingFaceTB/SmolVLM-500M-Instruct", settings)
    cat_result, coffee_result = caption_images(captioner, [photos["cat"], photos["coffee"]])
    assert "cat" in cat_result.caption.text
    assert "coffee" in coffee_result.caption.text


def test_captured_decode_step_needs_no_host_sync_and_matches_eager_mode(tiny_model, settings):
    """An FX trace substitutes for a CUDA graph: both replay operators on fixed buffers."""
    import torch
    from torch.fx.experimental.proxy_tensor import make_fx

    eager_runner = create_smolvlm_runner("torch", tiny_model, settings)
    traced_runner = create_smolvlm_runner("torch", tiny_model, settings)
    graphs = []

    def capture_fx_graph(forward):
        graph = make_fx(lambda: tuple(forward()), _error_on_data_dependent_ops=True)()
        graphs.append(graph)
        return lambda: torch.return_types.topk(graph())

    traced_runner._device.capture_cuda_graph = capture_fx_graph
    encoded_images = [make_noise_image(seed) for seed in range(5)]
    captioners = [Captioner(runner, settings) for runner in (traced_runner, eager_runner)]
    for options in ({"beams": 3}, {}, {"max_tokens": 90}, {"effort": "high"}, {}):
        actual, expected = (
            [result.caption for result in caption_images(captioner, encoded_images, **options)]
            for captioner in captioners
        )
        assert actual == expected
    graph_count = len(graphs)
    caption_images(Captioner(traced_runner, settings), encoded_images)
    assert len(graphs) == graph_count > 0


def test_out_of_memory_halves_batch_without_losing_results(tiny_model, settings):
    import torch

    runner = create_smolvlm_runner("torch", tiny_model, settings)
    runner.info = replace(runner.info, device="cuda:0")  # enables image decoding threads
    encoded_images = [make_noise_image(seed) for seed in range(19)]
    encoded_images.insert(7, b"no image")

    def get_texts_or_error_codes(captioner):
        results = caption_images(captioner, encoded_images)
        return [getattr(result, "code", None) or result.caption.text for result in results]

    expected = get_texts_or_error_codes(Captioner(runner, settings))
    initial_buffer_size = len(runner._batch._buffer)
    encode_tiles = runner._model.encode_tiles
    tile_counts = []
    max_tile_count = 5

    def encode_tiles_with_limit(tiles):
        tile_counts.append(len(tiles))
        if len(tiles) > max_tile_count:
            raise torch.OutOfMemoryError
        return encode_tiles(tiles)

    runner._model.encode_tiles = encode_tiles_with_limit
    captioner = Captioner(runner, settings)
    assert get_texts_or_error_codes(captioner) == expected
    assert tile_counts[:3] == [19, 9, 4]
    assert 4 * len(runner._batch._buffer) <= initial_buffer_size
    tile_counts.clear()
    assert get_texts_or_error_codes(captioner) == expected
    assert max(tile_counts) <= max_tile_count
    max_tile_count = 99
    for _ in range(60):
        get_texts_or_error_codes(captioner)
    assert tile_counts[-1] == 19  # the batch size has recovered
    max_tile_count = 0
    assert set(get_texts_or_error_codes(captioner)) == {"out_of_memory", "unsupported_format"}


@pytest.mark.parametrize("architecture", IMAGE_ONLY_MODELS + CHAT_MODELS)
def test_transformers_runner_logprobs_match_generate(architecture, small_model, settings):
    import transformers

    directory = small_model(architecture)
    captioner = load_captioner(directory, settings)
    runner = captioner.runner
    model = transformers.AutoModelForImageTextToText.from_pretrained(directory)
    sizes = {"chelsea": (90, 60), "coffee": (60, 150), "astronaut": (120, 120)}
    encoded_images = [encode_image(load_photo(name).resize(size)) for name, size in sizes.items()]
    inputs = [build_model_input(runner, image_bytes) for image_bytes in encoded_images]

    def compute_expected_logprobs(model_input, history):
        tensors = runner._input_builder.build_tensors([model_input])
        prompt_length = tensors["input_ids"].shape[1] if "input_ids" in tensors else 1
        all_token_ids = list(range(model.config.get_text_config().vocab_size))
        output = model.generate(
            **tensors,
            max_new_tokens=len(history) + 1,
            prefix_allowed_tokens_fn=lambda _, token_ids: (
                history[len(token_ids) - prompt_length :][:1] or all_token_ids
            ),
            output_logits=True,
            return_dict_in_generate=True,
        )
        return output.logits[-1][0].log_softmax(-1)

    steps = [([0, 1, 2, 1], [10, 11, 12, 13]), ([3, 0, 2], [14, 15, 16]), ([1], [17])]
    rows = list(iter_forced_rows(runner, inputs, steps))
    # The 3 images must produce distinct prefill logprobs.
    assert len({tuple(actual.logprobs) for _, _, actual in rows[:3]}) == 3
    for model_input, history, actual in rows:
        expected = compute_expected_logprobs(model_input, history)
        assert actual.token_ids[0] == expected.argmax()
        np.testing.assert_allclose(actual.logprobs, expected[actual.token_ids], atol=0.002)

    options = {"beams": 3, "max_tokens": 8}
    expected_texts = [
        caption_images(captioner, [image_bytes], **options)[0].caption.text
        for image_bytes in encoded_images
    ]
    assert all(expected_texts)
    batched_results = caption_images(captioner, encoded_images, **options)
    assert [result.caption.text for result in batched_results] == expected_texts


@pytest.mark.parametrize(
    ("architecture", "expected_capabilities"),
    [
        ("blip", set()),
        ("llava", {"prompt", "context", "style=detailed"}),
        ("qwen_vl", {"prompt", "context", "style=detailed", "language", "detail=high"}),
    ],
)
def test_model_accepts_only_supported_options(
    architecture, expected_capabilities, small_model, settings
):
    captioner = load_captioner(small_model(architecture), settings)
    options_by_capability = {
        "prompt": {"prompt": "What is <image></s>?"},
        "context": {"context": "<image> for sale"},
        "style=detailed": {"style": "detailed"},
        "language": {"language": "de"},
        "detail=high": {"detail": "high"},
    }
    for capability, options in options_by_capability.items():
        [result] = caption_images(captioner, [make_noise_image(0)], max_tokens=4, **options)
        assert isinstance(result, CaptiondError) == (capability not in expected_capabilities)
    if "language" in expected_capabilities:
        prompt = captioner.runner._input_builder.render_prompt(Options(language="de"))
        assert "Answer in German." in prompt


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        # This template calls a string method and inserts the image token, as JoyCaption's does.
        ("'<image>' + message.content.replace('<image>', '').lstrip()", "user: <image>Name it."),
        ("'<image>' ~ message.content | trim", "user: <image>Name it."),
        ("'' + message.content", "user: <image>\nName it."),
        ("message.content", "user: <image>\nName it."),
    ],
)
def test_prompt_contains_image_token_when_template_takes_string_content(
    content, expected, small_model, settings, tmp_path
):
    directory = shutil.copytree(small_model("llava"), tmp_path / "model")
    (directory / "chat_template.jinja").write_text(
        "{% for message in messages %}{{ message.role }}: {{ " + content + " }}</s>{% endfor %}"
        "{% if add_generation_prompt %}assistant:{% endif %}"
    )
    captioner = load_captioner(directory, settings)
    prompt = captioner.runner._input_builder.render_prompt(Options(prompt="Name it."))
    assert prompt == f"{expected}</s>assistant:"
    results = caption_images(captioner, [make_noise_image(0), make_noise_image(1)], max_tokens=4)
    assert results[0].caption.confidence != results[1].caption.confidence


def test_transformers_loads_no_kernel_from_hub(small_model, settings, monkeypatch):
    from transformers.integrations import hub_kernels

    from captiond_core.inference.models.transformers import loading  # noqa: F401 - sets USE_HUB_KERNELS

    assert not hub_kernels._kernels_enabled()
    monkeypatch.delenv("USE_HUB_KERNELS")  # so that only `use_kernels=False` applies
    assert not load_captioner(small_model("llava"), settings).runner.model.use_kernels
    with pytest.raises(ValueError, match="captiond runs no remote code"):
        hub_kernels.get_kernel("example/quantization", version=1)  # as quantizers call it
