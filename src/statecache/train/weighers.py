"""The static weigher and the router, as parameters (weighted state souping, Tong et al., 2026)."""

import math
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor, nn

from statecache.arrays import Floats
from statecache.compose.relevance import router_logits, static_logits
from statecache.model.weigher import KEY_WIDTH, Router, Weigher

FIRST_GAMMA, MOST_GAMMA = 14.0, 100.0


class Weighers(nn.Module):
    def __init__(self, kinds: Collection[str], d_model: int, start: Weigher) -> None:
        """Only `kinds` learn. Each goes on from its part of `start`, if there is one."""
        super().__init__()
        shared = _array(torch.randn(KEY_WIDTH, d_model) / d_model**0.5)
        router = start.router or Router(shared, shared, np.array(FIRST_GAMMA, np.float32))
        static = np.zeros(d_model, np.float32) if start.static is None else start.static
        self.kinds = kinds
        self.chunk = nn.Parameter(torch.tensor(router.chunk), "router" in kinds)
        self.question = nn.Parameter(torch.tensor(router.question), "router" in kinds)
        self.log_gamma = nn.Parameter(torch.tensor(math.log(router.gamma)), "router" in kinds)
        self.static = nn.Parameter(torch.tensor(static), "static" in kinds)

    def forward(self, chunk_summaries: Tensor, question_summaries: Tensor | None) -> Tensor:
        """The router's logits, or without questions the static ones, (pool_size, questions)."""
        with torch.autocast(self.static.device.type, enabled=False):  # gamma magnifies rounding
            if question_summaries is None:
                return static_logits(self.static, chunk_summaries)
            return router_logits(self._router(), chunk_summaries, question_summaries)

    def export(self, others: Weigher) -> Weigher:
        """What has been learned, with `others` for the kinds that have not."""
        router = Router(*map(_array, self._router()))
        return Weigher(
            router if "router" in self.kinds else others.router,
            _array(self.static) if "static" in self.kinds else others.static,
        )

    def _router(self) -> Router[Tensor]:
        return Router(self.chunk, self.question, self.log_gamma.exp().clamp(max=MOST_GAMMA))


def _array(tensor: Tensor) -> Floats:
    return tensor.detach().cpu().numpy()
