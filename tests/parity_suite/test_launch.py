import psutil
import pytest

from parity.reference.launch import RankError, launch

pytestmark = pytest.mark.usefixtures("machine")


def test_results_come_back_in_rank_order():
    assert launch("tests.parity_suite.ranks:total", 3) == [(0, 6), (1, 6), (2, 6)]


@pytest.mark.parametrize(
    ("how", "timeout", "message"),
    [
        ("raise", 600, r"(?s)Rank 1 of 3 failed.*ArithmeticError: planted"),
        ("SIGKILL", 600, r"Rank 1 of 3 died \(SIGKILL\)"),
        pytest.param("sleep", 20, "Rank 1 of 3 hung in misbehave", marks=pytest.mark.slow),
        pytest.param("SIGSTOP", 20, "Rank 1 of 3 hung and does not answer", marks=pytest.mark.slow),
    ],
)
def test_the_rank_at_fault_is_named_and_all_are_ended(how, timeout, message, tmp_path):
    with pytest.raises(RankError, match=message) as caught:
        launch("tests.parity_suite.ranks:misbehave", 3, how, tmp_path, timeout=timeout)
    assert "Rank 0" not in str(caught.value) and "Rank 2" not in str(caught.value)
    pids = [int(path.name) for path in tmp_path.iterdir()]
    assert len(pids) == 3 and not any(map(psutil.pid_exists, pids))
