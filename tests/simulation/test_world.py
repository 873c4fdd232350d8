import pytest

from simulators.world import run_batch


@pytest.mark.parametrize("seeds", ["5000:1000", "7:7", "1000", "all"])
def test_a_soak_that_would_try_no_seed_does_not_pass(monkeypatch, seeds):
    monkeypatch.delenv("SHEEPGROUP_SEED", raising=False)
    monkeypatch.setenv("SHEEPGROUP_SEEDS", seeds)
    with pytest.raises(ValueError, match="FIRST:END"):
        run_batch(lambda world: None, 1)
