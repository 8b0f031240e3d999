"""Caption options in the API, the client and the command line."""

import csv
import io
import json

import pytest

from captiond import ApiError
from captiond.commands.options import CAPTION_FLAGS
from captiond_core.schemas.options import Options
from tests.support.sample_images import make_noise_image

NON_DEFAULT_VALUES = {
    "style": "alt-text",
    "prompt": "What is it?",
    "context": "A mug",
    "language": "de",
    "detail": "high",
    "effort": "high",
    "max_tokens": 9,
    "beams": 2,
    "length_penalty": 2,
    "repetition_penalty": 2,
    "no_repeat_ngram": 0,
    "candidates": 2,
    "trace": True,
}


def test_every_option_is_a_flag_and_part_of_the_cache_key():
    assert ["model", *CAPTION_FLAGS] == ["model", *NON_DEFAULT_VALUES] == list(Options.model_fields)
    option_variants = [
        Options(),
        *(Options(**{name: value}) for name, value in NON_DEFAULT_VALUES.items()),
    ]
    assert len({variant.get_cache_key() for variant in option_variants}) == len(option_variants)
    assert [
        Options.model_validate_json(variant.get_cache_key()) for variant in option_variants
    ] == option_variants
    prompt_digest_fields = [
        name
        for name, value in NON_DEFAULT_VALUES.items()
        if Options(**{name: value}).get_prompt_digest()
    ]
    assert prompt_digest_fields == ["style", "prompt", "context", "language"]


@pytest.mark.parametrize(
    "fields",
    [
        {"language": "en-GB"},
        {"prompt": " "},
        {"style": "Caption"},
        {"trace": None},
    ],
)
def test_explicit_defaults_have_the_default_cache_key(fields):
    assert Options(**fields).get_cache_key() == Options().get_cache_key()


@pytest.mark.heavy
def test_candidates_and_trace_are_identical_in_every_interface(real_service, photos, tmp_path):
    options = {"candidates": 3, "trace": True}
    response = real_service.client.caption(photos["cat"], options=options)
    assert response.decode_strategy == "beam"
    assert (
        response.candidates[0].caption
        == response.caption
        == "".join(step.token for step in response.trace).strip()
    )
    scores = [candidate.score for candidate in response.candidates]
    assert (len(scores), scores) == (3, sorted(scores, reverse=True))
    expected = response.model_dump(include={"caption", "candidates", "trace"})

    job, [item] = real_service.run_job([photos["cat"]], options=options)
    [row] = csv.DictReader(
        io.StringIO(b"".join(real_service.client.export(job.id, "csv")).decode())
    )
    [search_result] = real_service.http.get("/v1/items", params={"job_id": job.id}).json()["items"]
    (tmp_path / "cat.jpg").write_bytes(photos["cat"])
    flags = ("--candidates", 3, "--trace")
    caption_stdout = real_service.run_cli("caption", tmp_path / "cat.jpg", *flags).stdout
    bulk_stdout = real_service.run_cli("bulk", tmp_path, *flags, "-o", "-").stdout
    csv_fields = row | {name: json.loads(row[name]) for name in options}
    for fields in (
        item.model_dump(),
        csv_fields,
        search_result,
        json.loads(caption_stdout),
        json.loads(bulk_stdout),
    ):
        assert {name: fields[name] for name in expected} == expected
    assert item.cached


def test_unsupported_option_is_rejected_at_submission_in_every_interface(real_service, tmp_path):
    german_options = {"language": "German"}
    allowed_root = real_service.settings["folder_roots"]
    for send_request in (
        lambda: real_service.client.submit([make_noise_image(0)], options=german_options),
        lambda: real_service.client.submit(
            ["https://example.com/a.jpg", {"url": "x", "options": german_options}]
        ),
        lambda: real_service.client.caption(make_noise_image(0), options=german_options),
        lambda: real_service.client.submit_source(allowed_root, options=german_options),
        lambda: real_service.client.schedules.add(
            source=str(allowed_root), cron="0 2 * * *", options=german_options
        ),
    ):
        with pytest.raises(
            ApiError, match=r"options\.language: .* supports only English"
        ) as exc_info:
            send_request()
        assert exc_info.value.code == "unsupported_option"
    (tmp_path / "a.png").write_bytes(make_noise_image(0))
    result = real_service.run_cli("caption", tmp_path, "--language", "de")
    assert (result.returncode, "supports only English" in result.stderr) == (1, True)
    assert (
        "--beams: Input should be less"
        in real_service.run_cli("caption", tmp_path, "--beams", 99).stderr
    )


def test_correction_applies_only_to_requests_with_the_same_prompt(service):
    image = make_noise_image("prompt digest")
    _, [item] = service.run_job([image], options={"max_tokens": 6})
    service.http.patch(f"/v1/items/{item.id}", json={"caption": "Corrected."}).raise_for_status()
    for options, is_correction_applied in [
        ({"beams": 2}, True),
        ({"prompt": "What is it?"}, False),
    ]:
        _, [item] = service.run_job([image], options=options | {"max_tokens": 6})
        assert item.reviewed is is_correction_applied


@pytest.mark.parametrize("argument_name", ["params", "data"])
def test_option_outside_the_options_field_is_rejected(service, argument_name):
    response = service.http.post(
        "/v1/captions",
        files={"image": make_noise_image(0)},
        **{argument_name: {"style": "detailed"}},
    )
    assert (response.status_code, "as `options`" in response.json()["detail"]) == (422, True)
