"""LoRA on a model whose weights alone take most of an H100."""

import pytest

from benchmarks.roofline.job import ReferenceJob
from jaxmoe.experiments.run.lower_bound import least_bytes
from jaxmoe.utils.collectives import peak_bytes
from tests.h100.topology import h100_devices

pytestmark = pytest.mark.h100

ONE_GPU = {"mesh": "1x1", "zero": None, "microbatches": 1, "data.batch_size": 1}


def test_rank_8_on_qwen3_30b_at_2048_tokens_fits_one_h100():
    h100_devices(1)
    job = ReferenceJob.of("4k", ONE_GPU | {"data.seq_len": 2048, "lora.rank": 8})
    compiled = job.compile()
    peak, memory = peak_bytes(compiled), compiled.memory_analysis()
    print(f"{peak / 1e9:.1f} GB, of which {memory.argument_size_in_bytes / 1e9:.1f} are state")
    # `jaxmoe train` checks both figures before it starts.
    assert 61e9 < least_bytes(job.config, job.model, 1, 1) <= peak <= 76e9
