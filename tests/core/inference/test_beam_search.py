"""Decoding and post-processing, with models whose probabilities are all specified."""

import math
import random
from itertools import product

import pytest
from hypothesis import given
from hypothesis import strategies as st

from captiond_core.inference import postprocess
from captiond_core.inference.captioner import generate_captions
from captiond_core.inference.runner import ModelInput
from captiond_core.schemas.options import Options
from tests.support.fake_runner import FakeRunner, make_scripted_model


def make_table_model(probabilities_by_text):
    return lambda history: probabilities_by_text.get("".join(history), {"": 1})


def make_random_model(seed):
    def get_probabilities(history):
        rng = random.Random(f"{seed}{history}")
        weights = {token: rng.random() + 0.01 for token in ("", " a", " b", " c")}
        return {token: weight / sum(weights.values()) for token, weight in weights.items()}

    return get_probabilities


def build_input(model, **options):
    return ModelInput(None, Options(**options), image_embeds=model)


def generate_caption(model, **options):
    return generate_captions(FakeRunner(), [build_input(model, **options)])[0]


GREEDY_SUBOPTIMAL_MODEL = make_table_model(
    {
        "": {" A": 0.6, " Two": 0.4},
        " A": {" cat": 0.4, " dog": 0.35, " fox": 0.25},
        " Two": {" dogs": 1},
    }
)


@pytest.mark.parametrize(
    ("script", "max_tokens", "text", "truncated"),
    [
        (" A| dog|.| It| runs|.", 48, "A dog.", False),
        (" A| dog|.\n\n|More", 48, "A dog.", False),
        (" A| Yahoo|!| logo|.", 48, "A Yahoo! logo.", False),
        (" A| St|.| Bernard|.| It", 48, "A St. Bernard.", False),
        (" A| U|.|S|.| flag|.", 48, "A U.S. flag.", False),
        (" A| |3|.|5| inch| disk|.|\n|More", 48, "A 3.5 inch disk.", False),
        (" A| |1|0|0|0|0|0|0| note", 48, "A 1000000 note", False),
        (" A| logo| logo| logo", 48, "A logo", False),
        (" A| red| logo| red| logo", 48, "A red logo red", False),
        (" A| big| red| dog| and| big| red| dog", 48, "A big red dog and big red", False),
        (" A| dog| on| a| skate|board", 5, "A dog", True),
        (" A| big| dog|,| a| cat", 5, "A big dog", True),
        (" A| big| red| dog| runs", 4, "A big red dog", True),
        (" A| big| dog|.", 4, "A big dog.", False),
    ],
)
def test_caption_is_one_sentence_of_whole_words(script, max_tokens, text, truncated):
    caption = generate_caption(make_scripted_model(script.split("|")), max_tokens=max_tokens)
    assert (caption.text, caption.truncated, caption.confidence) == (text, truncated, 1)


@pytest.mark.parametrize(
    ("options", "text", "truncated"),
    [
        ({"style": "detailed"}, "A cat. It naps.", False),
        ({"style": "detailed", "max_tokens": 5}, "A cat.", True),
        ({"prompt": "List them."}, "A cat. It naps. More", False),
    ],
)
def test_paragraph_stops_at_newline_and_answer_stops_at_eos(options, text, truncated):
    model = make_scripted_model([" A", " cat", ".", " It", " na", "ps", ".", "\n", "More"])
    caption = generate_caption(model, **options)
    assert (caption.text, caption.truncated) == (text, truncated)


@given(st.lists(st.integers(1, 12), min_size=1, max_size=16))
def test_finished_sequences_are_removed_without_affecting_other_rows(lengths):
    scripts = [
        [f" r{row_index}w{index}" for index in range(length)]
        for row_index, length in enumerate(lengths)
    ]
    runner = FakeRunner()
    inputs = [build_input(make_scripted_model(script)) for script in scripts]
    texts = [caption.text for caption in generate_captions(runner, inputs)]
    assert texts == ["".join(script).strip() for script in scripts]
    assert runner.decoded_row_count == sum(lengths)


def test_beam_search_outscores_greedy_search_and_ranks_candidates():
    assert generate_caption(GREEDY_SUBOPTIMAL_MODEL).text == "A cat"
    caption = generate_caption(GREEDY_SUBOPTIMAL_MODEL, candidates=3)
    assert caption.text == "Two dogs"
    assert [
        (candidate.caption, candidate.score, candidate.confidence)
        for candidate in caption.details.candidates
    ] == [
        (text, round(math.log(probability) / 2, 4), round(math.sqrt(probability), 4))
        for text, probability in {"Two dogs": 0.4, "A cat": 0.24, "A dog": 0.21}.items()
    ]


def test_trace_lists_tokens_with_their_alternatives():
    trace = generate_caption(GREEDY_SUBOPTIMAL_MODEL, trace=True).details.trace
    assert [(step.token, step.probability) for step in trace] == [(" A", 0.6), (" cat", 0.4)]
    assert [[(token.token, token.probability) for token in step.rivals] for step in trace] == [
        [(" Two", 0.4)],
        [(" dog", 0.35), (" fox", 0.25)],
    ]


def test_length_penalty_favors_longer_caption():
    model = make_table_model(
        {"": {" Cat": 0.6, " A": 0.4}, " A": {" fat": 1}, " A fat": {" cat": 1}}
    )
    assert generate_caption(model, beams=2, length_penalty=0).text == "Cat"
    assert generate_caption(model, beams=2, length_penalty=1).text == "A fat cat"


def test_repetition_penalty_lowers_score_of_previous_tokens():
    model = make_table_model(
        {"": {" red": 1}, " red": {" on": 1}, " red on": {" red": 0.55, " tan": 0.45}}
    )
    assert generate_caption(model).text == "red on red"
    assert generate_caption(model, repetition_penalty=1.5).text == "red on tan"


def test_high_effort_selects_consensus_caption():
    dog_phrases = {" dog runs": 0.25, " brown dog runs": 0.2, " dog runs fast": 0.2}
    model = make_table_model({"": {" A": 1}, " A": {" kite flies": 0.35, **dog_phrases}})
    assert generate_caption(model, beams=4).text == "A kite flies"
    assert generate_caption(model, effort="high").text == "A dog runs"


@given(st.integers(), st.integers(1, 4), st.integers(1, 3))
def test_no_repeat_ngram_prevents_duplicate_ngrams(seed, ngram_size, beam_count):
    words = generate_caption(
        make_random_model(seed), no_repeat_ngram=ngram_size, beams=beam_count, length_penalty=3
    ).text.split()
    start_indices = range(len(words) - ngram_size + 1)
    ngrams = [tuple(words[index : index + ngram_size]) for index in start_indices]
    assert words
    assert len(set(ngrams)) == len(ngrams)


@given(
    st.lists(st.tuples(st.integers(), st.integers(1, 8), st.integers(4, 9)), min_size=1, max_size=5)
)
def test_batched_beam_search_matches_unbatched(cases):
    inputs = [
        build_input(
            make_random_model(seed), candidates=beam_count, max_tokens=max_tokens, trace=True
        )
        for seed, beam_count, max_tokens in cases
    ]
    expected = [generate_captions(FakeRunner(), [model_input])[0] for model_input in inputs]
    assert generate_captions(FakeRunner(), inputs) == expected


@given(st.integers())
def test_exhaustive_beam_search_finds_most_probable_caption(seed):
    def get_probabilities(history):
        weights = make_random_model(seed)(history)
        probability = weights[" a"] / (weights[" a"] + weights[" b"])
        return {"": 1} if len(history) == 3 else {" a": probability, " b": 1 - probability}

    def compute_probability(tokens):
        return math.prod(
            get_probabilities(tokens[:index])[token] for index, token in enumerate(tokens)
        )

    expected = "".join(max(product((" a", " b"), repeat=3), key=compute_probability)).strip()
    assert generate_caption(get_probabilities, beams=8, no_repeat_ngram=0).text == expected


@pytest.mark.parametrize(
    ("text", "alt_text"),
    [
        ("An image of a dog.", "A dog."),
        ("A black and white photo of two men.", "Two men."),
        ("The image shows a picture of a bus.", "A bus."),
        ("In this image we can see a kite.", "A kite."),
        ("A mug with an image of a skull.", "A mug with a skull."),
        ("An x-ray image of a hand.", "An x-ray view of a hand."),
        ("A man taking a picture of a dog.", "A man taking a picture of a dog."),
        ("a photo of a cat", "a cat"),
    ],
)
def test_alt_text_omits_image_of_phrase(text, alt_text):
    assert postprocess.format_alt_text(text) == (alt_text, False)


@given(
    st.lists(
        st.sampled_from(["an", "image", "of", "dog,", "skateboarder", "with"]),
        min_size=1,
        max_size=60,
    )
)
def test_alt_text_fits_length_limit_and_ends_on_word_boundary(words):
    text, _ = postprocess.format_alt_text(" ".join([*words, "cat"]))
    assert 0 < len(text) <= 125
    assert "image of " not in text
    assert text.split()[-1].rstrip(",") in {"cat", "dog", "view", *words}


@pytest.mark.parametrize("beams", [1, 3])
@pytest.mark.parametrize("stop_token", ["", ".", ")", "\n"])
def test_only_prompted_answer_may_stop_after_first_word(stop_token, beams):
    model = make_table_model({"": {" A": 1}, " A": {stop_token: 0.9, " flask": 0.1}})
    assert generate_caption(model, beams=beams).text == "A flask"
    assert generate_caption(model, beams=beams, prompt="A or B?").text == f"A{stop_token}".strip()
