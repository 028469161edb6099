import itertools
import random

import pytest

from jetstream_pt.errors import ConfigError
from jetstream_pt.scheduling import buckets as b


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("1:32:64", (1, 2, 4, 8, 16, 32, 64)),
        ("128:128:1024", (128, 256, 384, 512, 640, 768, 896, 1024)),
        ("3:16:40", (3, 6, 12, 16, 32, 40)),
        ("100:64:200", (100, 128, 192, 200)),
        ("8:8:8", (8,)),
        ("200, 8,48,8", (8, 48, 200)),
    ],
)
def test_ladders_and_lists(text, expected):
    assert b.parse_buckets(text) == expected


@pytest.mark.parametrize("text", ["1:2", "a", "0:8:8", "16:8:8", "1:1:4096", "1,,2", "1000000"])
def test_bad_ladders_are_refused(text):
    with pytest.raises(ConfigError, match="--token_buckets"):
        b.parse_buckets(text)


def test_buckets_above_the_budget_are_omitted(caplog):
    assert b.within_budget(b.ladder(128, 128, 512), 300, 8) == ((128, 256), (384, 512))
    assert b.within_budget((8, 16), None, 8) == ((8, 16), ())
    assert b.within_budget((8, 16), None, 40) == ((8, 16, 40), ())
    assert b.within_budget((32, 64), 50, 40) == ((32, 50), (64,))
    assert not caplog.records


@pytest.mark.parametrize(("budget", "slots", "smallest"), [(64, 8, 128), (-5, 8, 128), (130, 200, 200)])
def test_a_budget_that_cannot_work_falls_back_with_an_error(budget, slots, smallest, caplog):
    assert b.within_budget((128, 256), budget, slots).kept[-1] == smallest
    (record,) = caplog.records
    assert record.levelname == "ERROR" and record.getMessage().endswith(f"smallest that works, {smallest}")


def test_padding_waste():
    assert b.padding_waste({3: 2, 8: 1, 17: 1}, (4, 8)) == pytest.approx(1 - 31 / 36)


@pytest.mark.parametrize("seed", range(20))
def test_best_buckets_equal_an_exhaustive_search(seed):
    rng = random.Random(seed)
    traffic = {rng.randint(1, 60): rng.randint(1, 50) for _ in range(9)}
    count, top = rng.randint(1, 4), max(traffic)
    others = itertools.combinations(sorted(traffic)[:-1], count - 1)
    best = b.best_buckets(traffic, count)
    assert len(best) == count
    assert b.padding_waste(traffic, best) == pytest.approx(min(b.padding_waste(traffic, (*c, top)) for c in others))


def test_traffic_survives_a_file(tmp_path):
    b.save_traffic(tmp_path / "t.json", {32: 5, 1: 9})
    assert b.load_traffic(tmp_path / "t.json") == {1: 9, 32: 5}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("[", "Expecting"),
        ("[]", "no step_sizes"),
        ('{"version": 2, "step_sizes": {"1": 1}}', "version 2"),
        ('{"version": 1, "step_sizes": {"0": 1}}', "not a step size"),
        ('{"version": 1, "step_sizes": {}}', "no steps"),
    ],
)
def test_bad_traffic_files_name_the_cause(tmp_path, content, cause):
    (tmp_path / "t.json").write_text(content)
    with pytest.raises(ConfigError, match=cause):
        b.load_traffic(tmp_path / "t.json")
