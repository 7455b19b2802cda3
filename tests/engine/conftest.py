import os

import pytest
import torch

# Triton reads this as it is imported, so it must be set before any test can do that.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture
def device():
    """The GPU if there is one: the same tests then check the compiled kernels."""
    return "cuda" if torch.cuda.is_available() else "cpu"
