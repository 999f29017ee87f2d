"""A LoRA run trains the rows of the tokens that its base has not learnt, and of no others."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from jaxmoe.experiments.config import load_config
from jaxmoe.experiments.run.job import prepare
from jaxmoe.experiments.tasks.token_rows import untrained_rows
from tests.cli.test_stored_runs import stored  # noqa: F401

USER, BOT, END = 21, 22, 23  # in the stored base they share one row of each table
with_base = pytest.mark.parametrize("stored", ["lora"], indirect=True)


def test_twins_zeros_and_the_mean_are_untrained():
    rng = np.random.default_rng(0)
    table = 1 + rng.standard_normal((9000, 32), np.float32)
    table[1] = table[8999] + 0.03 * table[5]
    table[2], table[3], table[4] = 1e-20, table.mean(0), table[8998] + 0.2 * table[5]
    assert untrained_rows(table, range(6)) == {1, 2, 3}
    assert untrained_rows(table, range(6), among=range(100)) == {2, 3}
    assert untrained_rows(table, []) == set()


def chosen(**settings):
    said = []
    data = {"data.seq_len": 256, "data.batch_size": 2, "mesh": "1x1"}
    job = prepare(load_config("settings.toml", data | settings), say=said.append)
    return (
        job.config.lora.tokens,
        job.info["trained_parameters"],
        [s for s in said if "learnt" in s],
    )


@with_base
def test_a_templates_untrained_tokens_are_chosen_and_named(stored):  # noqa: F811
    tokens, trained, (line,) = chosen()
    assert (tokens, trained) == ((USER, BOT, END), 512 + 2 * 3 * 16) and "<end>" in line
    assert chosen(**{"lora.tokens": []}) == ((), 512, [])


@with_base
def test_a_token_that_is_never_scored_needs_no_row_of_the_head(stored):  # noqa: F811
    tensors, rng = load_file("base/model.safetensors"), np.random.default_rng(0)
    tensors["model.embed_tokens.weight"][USER:] = 0.3 * rng.standard_normal((3, 16))
    save_file(tensors, "base/model.safetensors")
    assert chosen()[0] == (END,)
    tensors["lm_head.weight"][END] = 0.3 * rng.standard_normal(16)
    save_file(tensors, "base/model.safetensors")
    assert chosen() == (None, 512, [])
