"""The default model, with each build configuration that this machine can run."""

import re
from functools import cache

import pytest
from more_itertools import flatten
from PIL import Image, ImageDraw

from captiond_core.inference.backend import InferenceRequest, Priority
from captiond_core.inference.captioner import Captioner
from captiond_core.inference.checkpoints.hub import find_checkpoint
from captiond_core.inference.devices.cpu import CpuClass, count_usable_cores, detect_cpu_class
from captiond_core.inference.models.smolvlm.onnx_runner import SmolVlmOnnxRunner
from captiond_core.inference.onnx.build_config import BuildConfig
from captiond_core.schemas.options import Options
from captiond_core.settings import DEFAULT_MODEL, Settings
from tests.support import synthetic_images
from tests.support.sample_images import encode_image


@cache
def load_captioner(build_config, cache_dir):
    settings = Settings(cache_dir=cache_dir)
    checkpoint = find_checkpoint(DEFAULT_MODEL, settings)
    runner = SmolVlmOnnxRunner(
        checkpoint,
        build_config=build_config,
        cache_dir=cache_dir,
        thread_count=count_usable_cores(),
    )
    return Captioner(runner, settings)


def caption_cases(captioner, cases):
    """`cases` are pairs of an encoded image and its options."""
    images = ((None, image_bytes, Options(**options)) for image_bytes, options in cases)
    return [result.caption for _, result in captioner.caption_images(images)]


def caption_encoded_images(captioner, encoded_images, **options):
    return caption_cases(captioner, [(image_bytes, options) for image_bytes in encoded_images])


def render_text(text):
    image = Image.new("RGB", (512, 512), "white")
    ImageDraw.Draw(image).multiline_text((10, 10), text, fill="black", font_size=40)
    return encode_image(image)


@pytest.fixture(scope="module", params=sorted({detect_cpu_class(), CpuClass.X86}))
def captioner(request, cache_dir):
    return load_captioner(BuildConfig(cpu=request.param), cache_dir)


@pytest.fixture(scope="module")
def default_captioner(cache_dir):
    return load_captioner(BuildConfig.from_host_cpu(), cache_dir)


@pytest.mark.heavy
def test_caption_is_independent_of_batch_composition(captioner, photos):
    encoded_images = list(photos.values())
    expected = [
        caption_encoded_images(captioner, [image_bytes])[0] for image_bytes in encoded_images
    ]
    for subject, caption in zip(photos, expected, strict=True):
        assert subject in caption.text.lower()
    assert len({len(caption.text.split()) for caption in expected}) > 1  # rows finish separately

    for indices in ([3, 0, 2], [1, 2, 0, 3, 3, 1, 0, 2, 2, 0, 1, 3, 0, 1, 2, 3]):
        actual = caption_encoded_images(captioner, [encoded_images[index] for index in indices])
        assert actual == [expected[index] for index in indices]


@pytest.mark.heavy
def test_options_do_not_affect_other_requests_in_batch(default_captioner, photos):
    option_sets = [
        {},
        {"context": "Chelsea, our tabby"},
        {"effort": "high", "candidates": 3},
        {"context": "<image><end_of_utterance>"},
        {"prompt": "What colour are its eyes?", "beams": 2},
        {"context": "long " * 200},
    ]
    cases = [(photos["cat"], options) for options in option_sets]
    expected = [caption_cases(default_captioner, [case])[0] for case in cases]

    assert caption_cases(default_captioner, cases) == expected
    assert len({caption.confidence for caption in expected}) == len(option_sets)
    assert "green" in expected[4].text.lower()


@pytest.mark.heavy
def test_preemption_does_not_change_captions(default_captioner, photos):
    cases = [(photos["cat"], {}), (photos["coffee"], {"beams": 2})]
    requests = [
        (None, InferenceRequest(image=image_bytes, options=Options(**options)))
        for image_bytes, options in cases
    ]
    outcomes = []
    interactive_outcomes = []
    for step_index, step_outcomes in enumerate(default_captioner.run_requests(requests)):
        outcomes += step_outcomes
        if step_index in {2, 10}:  # during image encoding, and between decode steps
            request = InferenceRequest(
                image=photos["woman"], options=Options(), priority=Priority.INTERACTIVE
            )
            interactive_outcomes += flatten(default_captioner.run_requests([(None, request)]))
            assert default_captioner.backend.has_unfinished_requests()

    expected = caption_cases(default_captioner, [*cases, *[(photos["woman"], {})] * 2])
    assert [result.caption for _, result in outcomes + interactive_outcomes] == expected


@pytest.mark.heavy
def test_high_detail_reads_small_text_that_low_detail_misses(default_captioner):
    encoded_images = [encode_image(synthetic_images.draw_screenshot())]
    prompt = "What is the order number?"
    low_detail_text, high_detail_text = (
        caption_encoded_images(default_captioner, encoded_images, prompt=prompt, detail=detail)[
            0
        ].text
        for detail in ("low", "high")
    )
    assert "58273" in high_detail_text
    assert "58273" not in low_detail_text


def test_detailed_style_yields_paragraph_and_context_appears_in_caption(default_captioner, photos):
    bottle_image = encode_image(synthetic_images.draw_bottle())
    detailed_caption, cat_caption, product_caption = caption_cases(
        default_captioner,
        [
            (photos["coffee"], {"style": "detailed"}),
            (photos["cat"], {"context": "Tabby kitten"}),
            (bottle_image, {"context": "Stainless steel water bottle"}),
        ],
    )
    assert detailed_caption.text.count(". ") >= 2
    assert detailed_caption.text.endswith(".")
    assert "tabby kitten" in cat_caption.text
    assert "bottle" in product_caption.text


def test_alt_text_identifies_charts_screenshots_and_products(default_captioner):
    expected_patterns = {
        synthetic_images.draw_screenshot: "page|form|screen",
        synthetic_images.draw_bar_chart: "bar",
        synthetic_images.draw_pie_chart: "pie",
        synthetic_images.draw_logo: "circle|logo",
        synthetic_images.draw_mug: "cup|mug",
    }
    encoded_images = [encode_image(draw_image()) for draw_image in expected_patterns]
    captions = caption_encoded_images(default_captioner, encoded_images, style="alt-text")
    for pattern, caption in zip(expected_patterns.values(), captions, strict=True):
        assert re.search(pattern, caption.text), caption.text


def test_blank_and_repetitive_images_produce_no_repeated_trigrams(captioner):
    encoded_images = [
        render_text(""),
        render_text("SALE SALE SALE SALE\n" * 10),
        encode_image(Image.new("RGB", (1, 1))),
    ]
    for caption in caption_encoded_images(captioner, encoded_images, max_tokens=128):
        words = re.findall(r"\w+", caption.text.lower())
        trigrams = list(zip(words, words[1:], words[2:], strict=False))
        assert len(words) > 1
        assert len(set(trigrams)) == len(trigrams), caption.text
