from importlib.util import find_spec

import pytest

from parity.compare.machine import detect


@pytest.fixture(scope="session")
def machine():
    if not (find_spec("torch") and find_spec("transformers")):
        pytest.skip("needs the parity extra")
    return detect(cpu=True, timeout=1200)
