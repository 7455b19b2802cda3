"""The fast reading of a batch against the plain one, which composes real states."""

import pytest
import torch

from statecache.train.objective import Objective


def losses_and_gradients(objective, batch):
    objective.model.zero_grad()
    losses = objective(batch)
    losses.total.backward()
    gradients = {name: p.grad for name, p in objective.model.named_parameters() if p.requires_grad}
    return losses.by_token.detach()[batch.answer_weights > 0], gradients


@pytest.mark.parametrize(
    "overrides",
    [
        *({"settings__compose": m} for m in ("picaso-r", "picaso-s", "caso", "soup", "sum")),
        {"batches__pool_sizes": [1], "batches__questions": 11},
        {"batches__conflicting": 1, "batches__unanswerable": 0.5, "span_loss": 0.5},
        {"span_loss": 0.5, "settings__unmix": 0.05},
        {"tune": "lora"},
    ],
    ids=str,
)
def test_losses_and_gradients_are_those_of_composed_states(workshop, monkeypatch, overrides):
    objective, batch = workshop.objective(settings__prefix="", **overrides)
    batch.chunk_lengths[:2] = torch.tensor([1, 2])  # shorter than the convolution's tail
    assert objective.suits_ragged(batch)
    fast = losses_and_gradients(objective, batch)
    monkeypatch.setattr(Objective, "suits_ragged", lambda *_: False)
    torch.testing.assert_close(fast, losses_and_gradients(objective, batch), rtol=1e-3, atol=2e-5)
