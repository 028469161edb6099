import pytest
from example_samplers import Budget, FreshPairs, TopA

from jetstream_pt import check_sampler


@pytest.mark.parametrize("sampler", [TopA, FreshPairs, Budget])
def test_sampler_is_valid_seeded_and_independent(sampler):
    check_sampler(sampler)
