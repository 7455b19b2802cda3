"""The shapes of the published Mamba-2 checkpoints, for measuring without their weights."""

from statecache.model.config import Config
from statecache.model.families.mamba2 import mamba2_config


def _state_spaces(d_model: int, layers: int) -> Config:
    return mamba2_config(d_model, layers, 50288, heads=d_model // 32, head_dim=64, d_state=128)


PUBLISHED_SHAPES = {
    "mamba2-130m": _state_spaces(768, 24),
    "mamba2-370m": _state_spaces(1024, 48),
    "mamba2-780m": _state_spaces(1536, 48),
    "mamba2-1.3b": _state_spaces(2048, 48),
    "mamba2-2.7b": _state_spaces(2560, 64),
    "mamba-codestral": mamba2_config(
        4096, 64, 32768, tied=False, heads=128, head_dim=64, d_state=128, groups=8
    ),
}
