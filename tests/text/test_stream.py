import random
import string

import pytest

from jetstream_pt.text import TextStream

HARD = "ďábel 🔥 你好"


def continuation(tokenizer, prompt, answer):
    prompt_ids, ids = tokenizer.encode(prompt), tokenizer.encode(prompt + answer)
    assert ids[: len(prompt_ids)] == prompt_ids
    return prompt_ids, ids[len(prompt_ids) :]


def run(tokenizer, prompt_ids, ids, stop=()):
    stream = TextStream(tokenizer, prompt_ids, stop)
    return [*map(stream.push, ids), stream.flush()], stream.stopped


def letters(loaded, text):
    """A tokenizer, and `text` as one token to the byte."""
    return loaded["tiktoken"], list(text.encode())


def test_a_cut_at_any_token_gives_whole_characters(tokenizer):
    prompt, ids = continuation(tokenizer, "Hello", " " + HARD)
    texts = ["".join(run(tokenizer, prompt, ids[:cut])[0]) for cut in range(len(ids) + 1)]
    assert texts[-1] == " " + HARD
    assert all(texts[-1].startswith(text) for text in texts)
    assert len(set(texts)) < len(texts), "no cut fell inside a character"


@pytest.mark.parametrize("name", ["t5", "metaspace", "sentencepiece", "byte_fallback"])
def test_spaces_are_kept_the_first_included(loaded, name):
    chunks, _ = run(loaded[name], *continuation(loaded[name], "Hello", " world and all of you"))
    assert "".join(chunks) == " world and all of you"


def test_the_answer_completes_a_character_that_the_prompt_began(loaded):
    tokenizer, ids = letters(loaded, "a🔥b")
    for cut in (2, 3, 4):
        assert "".join(run(tokenizer, ids[:cut], ids[cut:])[0]) == "🔥b"


def test_bytes_that_can_never_be_text_do_not_hold_up_the_rest(loaded):
    assert run(loaded["tiktoken"], [], [0xFF, ord("a"), 0xE4, ord("b")])[0] == ["\ufffd", "a", "", "\ufffdb", ""]


def test_special_and_padding_ids_give_no_text(tokenizer):
    ids = [*tokenizer.eos_ids, tokenizer.bos_id, tokenizer.vocab_size, tokenizer.vocab_size + 99]
    assert "".join(run(tokenizer, [tokenizer.vocab_size], ids)[0]) == ""


def test_no_part_of_a_stop_string_is_sent(tokenizer):
    chunks, stopped = run(tokenizer, *continuation(tokenizer, "Hello", " " + string.ascii_uppercase), ["DEFGHIJ"])
    assert ("".join(chunks), stopped) == (" ABC", True)


def test_a_near_miss_is_sent_as_soon_as_it_misses(loaded):
    tokenizer, ids = letters(loaded, "CDEFxDE")
    assert run(tokenizer, [], ids, ["DEFG"]) == (["C", "", "", "", "DEFx", "", "", "DE"], False)


def test_a_match_that_may_not_stop_stays_text(loaded):
    tokenizer, ids = letters(loaded, "abxab")
    stream = TextStream(tokenizer, [], ["ab", "abc"])
    chunks = [stream.push(id_, can_stop=index >= 2) for index, id_ in enumerate(ids)]
    assert ("".join(chunks), stream.stopped) == ("abx", True)


def test_stops_agree_with_a_search_of_the_whole_text(loaded):
    tokenizer, rng = loaded["byte_level"], random.Random(0)
    for _ in range(1500):
        text = "".join(rng.choices("aab é", k=rng.randint(1, 24)))
        stop = ["".join(rng.choices("aab é", k=rng.randint(1, 6))) for _ in range(rng.randint(1, 3))]
        matches = [(text.find(s) + len(s), text.find(s)) for s in stop if s in text]
        chunks, stopped = run(tokenizer, [], tokenizer.encode(text), stop)
        assert ("".join(chunks), stopped) == ((text[: min(matches)[1]], True) if matches else (text, False))
