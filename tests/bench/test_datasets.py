import json
import pickle
import statistics

import pytest

from jetstream_pt.bench.conversations import Pair, read_pairs
from jetstream_pt.bench.datasets import Prompt, load_prompts
from jetstream_pt.bench.settings import MAX_RATES, DatasetConfig
from jetstream_pt.errors import ConfigError


class Words:
    """A token for each word."""

    def encode(self, text, add_bos):
        return [len(word) for word in text.split()]


def conversation(*turns):
    return {"conversations": [{"from": speaker, "value": text} for speaker, text in turns]}


RECORDS = [
    conversation(("human", "où est\u2028la gare"), ("gpt", "tout droit")),
    conversation(("human", "nobody answers")),
    conversation(("system", "be brief"), ("User", "hi"), ("assistant", "hello")),
    {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}, {"role": "tool"}]},
    {"input": "c", "output": "d"},
]
LAYOUTS = {
    "list": json.dumps(RECORDS, indent=1),
    "lines": "\r\n\r\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS),
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_files_as_people_save_them(tmp_path, layout, encoding):
    path = tmp_path / "data"
    path.write_bytes(LAYOUTS[layout].encode(encoding))
    assert read_pairs(str(path)) == [
        Pair("où est\u2028la gare", "tout droit", "human", 0),
        Pair("hi", "hello", "human", 2),
        Pair("a", "b", "human", 3),
        Pair("c", "d", "human", 4),
    ]


def test_half_an_emoji_is_replaced(tmp_path):
    path = tmp_path / "data"
    path.write_text(r'{"input": "a\ud83d", "output": "\ud83d\udd25"}')
    assert read_pairs(str(path)) == [Pair("a\ufffd", "🔥", "human", 0)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (pickle.dumps(RECORDS), "is a pickle"),
        (b'{"input": "a", "output": "b"}\n{"input": ', "not JSON or JSON Lines: Expecting value at line 2"),
        (b'[{"input": "a", "output": "b"}, {"conversations": [7]}]', "record 2 of"),
        (b"[" * 100_000, "nested too deeply"),
        ('["é"]'.encode("cp1252"), "not UTF-8"),
    ],
    ids=["pickle", "cut", "shape", "depth", "encoding"],
)
def test_bad_files(tmp_path, data, message):
    path = tmp_path / "data"
    path.write_bytes(data)
    with pytest.raises(ConfigError, match=message):
        read_pairs(str(path))


def test_sharegpt_selection(tmp_path):
    def record(speaker, prompt, answer):
        return conversation((speaker, "ab " * prompt), ("gpt", "c " * answer))

    lengths = [(4, 4), (3, 9), (9, 3), (10, 6), (11, 4), (10, 7)]
    path = tmp_path / "data.json"
    path.write_text(json.dumps([*(record("human", *pair) for pair in lengths), record("gpt", 5, 5)]))

    def load(**flags):
        limits = {"max_input_length": 10, "max_target_length": 16, "tokenizer": "words"}
        prompts = load_prompts(DatasetConfig(dataset="sharegpt", dataset_path=path, **limits, **flags), Words())
        return sorted((prompt.index, prompt.content, prompt.max_tokens) for prompt in prompts)

    assert load() == [(0, (2,) * 4, 4), (3, (2,) * 10, 6)]
    assert load(conversation_starter="gpt", max_output_length=99) == [(6, (2,) * 5, 99)]
    assert len(load(conversation_starter="both", num_prompts=-1)) == 3
    assert len(load(num_prompts=1)) == 1
    with pytest.raises(ConfigError, match="none has a prompt of 6 to 10 tokens"):
        load(conversation_starter="gpt", min_input_length=6)


def test_synthetic_lengths_are_seeded_bounded_and_long_tailed():
    config = DatasetConfig(dataset="synthetic", median_input_length=50, max_input_length=400, max_target_length=600)
    prompts = load_prompts(config, None)
    lengths = [len(prompt.content) for prompt in prompts]
    assert prompts == load_prompts(config, None)
    assert statistics.median(lengths) == pytest.approx(50, rel=0.1)
    assert statistics.quantiles(lengths, n=100)[-1] > 5 * 50
    assert all(4 <= p.length == len(p.content) <= 400 and p.length < p.length + p.max_tokens <= 600 for p in prompts)
    assert len({prompt.content[:4] for prompt in prompts}) == len(prompts) == 1000


def test_prefix_cache_prompts_share_exactly_the_prefix():
    config = DatasetConfig(dataset="prefix_cache_test", num_prompts=20, prefix_cache_test_common_len=40)
    prompts = load_prompts(config, None)
    assert len({prompt.content[:40] for prompt in prompts}) == 1
    assert len({prompt.content[:41] for prompt in prompts}) > 10


@pytest.mark.parametrize("first", [0, 127, 128, 255])
def test_disguises_differ_from_each_other_and_stay_in_the_vocabulary(first):
    prompt = Prompt((first, 7), 1)
    firsts = {prompt.disguised(mark).content[0] for mark in range(1, MAX_RATES + 1)}
    assert len(firsts - {first}) == MAX_RATES
    assert firsts <= set(range(256))
