"""The shapes of the published Mamba-2 checkpoints, for measuring without their weights."""

from statecache.model.config import Mamba2Config


def _state_spaces(d_model: int, layers: int) -> Mamba2Config:
    return Mamba2Config(d_model, layers, d_model // 32, head_dim=64, d_state=128, vocab_size=50288)


PUBLISHED_SHAPES = {
    "mamba2-130m": _state_spaces(768, 24),
    "mamba2-370m": _state_spaces(1024, 48),
    "mamba2-780m": _state_spaces(1536, 48),
    "mamba2-1.3b": _state_spaces(2048, 48),
    "mamba2-2.7b": _state_spaces(2560, 64),
    "mamba-codestral": Mamba2Config(
        4096, 64, heads=128, head_dim=64, d_state=128, vocab_size=32768, groups=8, tied=False
    ),
}
