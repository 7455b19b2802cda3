import pytest
import torch


@pytest.fixture
def device():
    """The GPU if there is one: the same tests then check the compiled kernels."""
    return "cuda" if torch.cuda.is_available() else "cpu"
