from importlib.util import find_spec

import pytest

from parity.compare.machine import detect


@pytest.fixture(scope="session")
def machine():
    if not (find_spec("torch") and find_spec("transformers")):
        pytest.skip("needs the parity extra")
    return detect(cpu=True, timeout=1200)


@pytest.fixture
def run_case(machine):
    """Return a function that runs a case, or skips the test and names the missing packages."""

    def run(case):
        if case.missing:
            pytest.skip(f"needs {' and '.join(case.missing)}")
        return case.run(machine)

    return run
