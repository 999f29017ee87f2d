"""Packed rows against transformers on each document alone, past a window, a chunk and a budget."""

import functools

import jax
import numpy as np
import optax
import pytest

pytest.importorskip("transformers")

import torch

from jaxmoe.mesh import make_mesh
from jaxmoe.models import from_hf, lm_loss
from jaxmoe.testing import relative_error
from jaxmoe.training import Trainer
from parity.pretrained.checkpoint import gradient_errors
from parity.reference.pretrained import gradients_of, load
from tests.models.checkpoints import OWN_PARTS, batch, save
from tests.models.tiny import run

# Each row's documents. The second row is padded at both ends, and its ids are in no order.
SEGMENTS = np.stack(
    [
        np.repeat([0, 1, 2, 3], [7, 131, 1, 11]),
        np.repeat([-1, 5, 2, 4, -1], [3, 10, 69, 62, 6]),
    ]
)
BATCH = batch(*SEGMENTS.shape) | {"segments": SEGMENTS, "mask": SEGMENTS >= 0}


def each_document_alone(folder):
    """Return transformers' logits, and its gradients of the mean loss over all documents."""
    model, mask = load(folder), BATCH["mask"]
    logits = np.zeros((*mask.shape, model.config.vocab_size), np.float32)
    for row, ids in enumerate(SEGMENTS):
        for places in (ids == document for document in set(ids) - {-1}):
            tokens, labels = (
                torch.tensor(BATCH[k][row, places]).long() for k in ("tokens", "labels")
            )
            found = model(tokens[None], use_cache=False).logits[0]
            loss = torch.nn.functional.cross_entropy(found, labels, reduction="sum")
            (loss / mask.sum()).backward()
            logits[row, places] = found.detach()
    return logits, gradients_of(model)


@pytest.mark.slow
@pytest.mark.parametrize("case", OWN_PARTS)
def test_logits_and_gradients_with_rows_split_over_a_mesh(case, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxmoe.kernels.recurrence._SPAN", 2)
    monkeypatch.setattr("jaxmoe.kernels.portable_attention._SLICE", 48)
    monkeypatch.setattr("jaxmoe.models.indexer._SLICE", 48)
    logits, gradients = each_document_alone(save(tmp_path, case))
    model, mask = from_hf(tmp_path), BATCH["mask"]
    found = jax.device_get(run(model, BATCH["tokens"], mask=mask, segments=SEGMENTS)[0])
    assert relative_error(found[mask], logits[mask]) < 1e-4

    loss, mesh = functools.partial(lm_loss, balance_coef=0.0), make_mesh(2, 2, context=2)
    trainer = Trainer(model, loss, optax.sgd(1.0), mesh=mesh, zero=OWN_PARTS.index(case))
    errors = gradient_errors(model, trainer.gradients(trainer.init(0), BATCH)[1], gradients)
    assert {name: error for name, error in errors.items() if error > 1e-4} == {}
