import pytest

from tests.faults.stress import stress

JOBS = ("train", "infer", "differentiate", "share_a_forward")


@pytest.mark.parametrize(
    ("seed", "kills", "seconds", "link"),
    [
        (0, 2, 6, "auto"),
        pytest.param(1, 10, 30, "auto", marks=[pytest.mark.slow, pytest.mark.long]),
        pytest.param(2, 5, 20, "ray", marks=[pytest.mark.slow, pytest.mark.long]),
    ],
)
def test_every_answer_and_the_final_weights_are_plain_torchs(
    ray_cluster, seed, kills, seconds, link
):
    outcomes = stress(seed, kills, seconds, link=link)
    assert all(outcomes[job, "done"] for job in JOBS), outcomes
    assert outcomes["infer", "cancelled"] and outcomes["infer", "late"], outcomes
