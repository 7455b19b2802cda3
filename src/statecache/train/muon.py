"""Muon (Jordan et al., 2024): momentum, orthogonalised before it is applied.

torch's own works in bfloat16 everywhere, which takes most CPUs many seconds a step, and on one
matrix at a time, which leaves a GPU waiting for launches.
"""

from collections import defaultdict
from collections.abc import Iterable

import torch
from torch import Tensor

MOMENTUM = 0.9


class Muon(torch.optim.Optimizer):
    def __init__(self, matrices: Iterable[Tensor], rate: float, weight_decay: float) -> None:
        by_shape = defaultdict(list)
        for matrix in matrices:
            by_shape[matrix.shape].append(matrix)
        groups = [{"params": alike} for alike in by_shape.values()]
        super().__init__(groups, {"lr": rate, "weight_decay": weight_decay})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            directions = []
            for matrix in group["params"]:
                state = self.state[matrix]
                if not state:
                    state["momentum"] = torch.zeros_like(matrix)
                state["momentum"].lerp_(matrix.grad, 1 - MOMENTUM)
                directions.append(matrix.grad.lerp(state["momentum"], MOMENTUM))  # Nesterov
            updates = orthogonalise(torch.stack(directions))
            rows, columns = updates.shape[1:]
            size = group["lr"] * max(1, rows / columns) ** 0.5
            for matrix, update in zip(group["params"], updates, strict=True):
                matrix.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=size)


def orthogonalise(matrices: Tensor) -> Tensor:
    """Push every singular value to about 1, by five Newton-Schulz steps."""
    if matrices.shape[1] > matrices.shape[2]:
        return orthogonalise(matrices.mT).mT
    X = matrices / matrices.norm(dim=(1, 2), keepdim=True).clamp(min=1e-12)
    X = X.bfloat16() if X.is_cuda else X
    for _ in range(5):
        gram = X @ X.mT
        X = X.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), X, beta=3.4445)
    return X
