import subprocess
import sys
from pathlib import Path

import pytest

SOAK = Path(__file__).parents[2] / "scripts" / "soak.py"


@pytest.mark.slow
@pytest.mark.full
def test_a_run_killed_at_random_ends_as_an_unbroken_one():
    done = subprocess.run([sys.executable, SOAK, "--kills", "3"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "After 3 kills" in done.stdout
