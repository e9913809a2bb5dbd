"""A task trained by a loop that shares no code with the training core."""

import numpy as np
import pytest
import torch


def train(task, steps, batch_size, max_norm):
    """AdamW at lr=0.01 with a linear schedule. Returns the model, and each update's examples, loss and norm."""
    torch.manual_seed(0)
    model, size = task.model(), len(task.train)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=0.01)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / steps)
    orders = [np.random.default_rng([0, epoch]).permutation(size).tolist() for epoch in range(steps)]
    batches = [order[start : start + batch_size] for order in orders for start in range(0, size, batch_size)]
    rows = []
    for indices in batches[:steps]:
        batch = torch.utils.data.default_collate([task.train[index] for index in indices])
        loss, norm = task.loss(model, batch), torch.zeros(())
        if not loss.isnan():
            loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        rows.append((len(indices), None if loss.isnan() else loss.item(), norm.item()))
    return model, rows


def assert_same(done, cell, model, rows):
    assert cell["verdict"] == "equivalent", cell
    torch.testing.assert_close(torch.load(done.path(cell) / "weights.pt"), model.state_dict(), rtol=0, atol=2e-6)
    history = [(row["effective_batch"], row["loss"], row["grad_norm"]) for row in done.history(cell) if row["step"]]
    assert history == [pytest.approx(row, rel=1e-4) for row in rows]
