import pytest

from tests.chaos import chaos


@pytest.mark.timeout(400)
async def test_a_short_chaos_run(tmp_path):
    summary = await chaos(tmp_path, faults=5, seed=3)
    assert sum(summary["faults"].values()) == 5 and summary["writes"] > 0
