"""The plan is a plain value, so these tests need no tensors."""

import hypothesis
import hypothesis.strategies as st
import pytest

from shared_vars.optimizers.plan import Candidate, PackingOptions, make_plan

pytestmark = pytest.mark.quick
CANDIDATES = st.lists(
    st.builds(Candidate, st.integers(0, 150), st.integers(0, 1), st.sampled_from([None, "odd"])),
    max_size=30,
)


@hypothesis.given(CANDIDATES, st.integers(1, 5))
def test_a_plan_covers_each_variable_once_within_its_limits(candidates, owners):
    plan = make_plan(candidates, PackingOptions(100, 60), owners)
    assert sorted(index for unit in plan for index in unit.members) == list(range(len(candidates)))
    for unit in plan:
        members = [candidates[index] for index in unit.members]
        assert unit.nbytes == sum(member.nbytes for member in members)
        assert unit.is_bucket == (unit.reason is None)
        if unit.is_bucket:
            assert unit.nbytes <= 100
            assert len({member.kind for member in members}) == 1
            assert all(member.nbytes <= 60 and not member.reason for member in members)

    shares = [[unit.nbytes for unit in plan if unit.owner == owner] for owner in range(owners)]
    fullest = max(shares, key=sum)
    assert sum(fullest) - min(map(sum, shares)) <= min(filter(None, fullest), default=0)


def test_an_embedding_that_is_half_the_model_has_a_device_to_itself():
    plan = make_plan([*[Candidate(10**6)] * 12, Candidate(12 * 10**6)], PackingOptions(), owners=4)
    assert [sum(unit.owner == owner for unit in plan) for owner in range(4)] == [1, 4, 4, 4]
    assert plan[-1].owner == 0


def test_variables_are_split_only_until_the_owners_are_even():
    def split(*sizes):
        candidates = [Candidate(size << 20, shard_bytes=(size << 18,) * 4) for size in sizes]
        return {
            unit.members[0] for unit in make_plan(candidates, PackingOptions(), 4) if unit.is_shard
        }

    assert split(4, 4, 4, 4) == set()
    assert split(4, 40, 4, 4, 4) == {1}
