import pytest
import torch

from statecache.engine.nn.mamba2 import BLOCK_TOKENS, scan, step

NAMES = ("x", "dt", "A", "B", "C", "state")


def loop(x, dt, A, B, C, state):
    outputs = []
    for t in range(x.shape[1]):
        y, state = step(x[:, [t]], dt[:, [t]], A, B[:, [t]], C[:, [t]], state)
        outputs.append(y)
    return torch.cat(outputs, 1), state


@pytest.mark.parametrize("length", [1, BLOCK_TOKENS - 1, BLOCK_TOKENS, 2 * BLOCK_TOKENS + 1])
@pytest.mark.parametrize("rate", [0.01, 5.0], ids=["weak decay", "strong decay"])
def test_outputs_and_gradients_equal_the_loop(length, rate):
    torch.manual_seed(0)
    batch, heads, head_dim, groups, d_state = 2, 4, 3, 2, 5
    inputs = [
        torch.randn(batch, length, heads, head_dim),
        torch.rand(batch, length, heads),
        -rate * torch.rand(heads),
        torch.randn(batch, length, groups, d_state),
        torch.randn(batch, length, groups, d_state),
        torch.randn(batch, heads, head_dim, d_state),
    ]
    results = []
    for function in (scan, loop):
        leaves = [tensor.clone().requires_grad_() for tensor in inputs]
        y, final = function(*leaves)
        gradients = torch.autograd.grad(y.sin().sum() + final.sin().sum(), leaves)
        results.append({"y": y, "final": final, **dict(zip(NAMES, gradients, strict=True))})
    for name, expected in results[1].items():
        assert (results[0][name] - expected).norm() <= 1e-3 * expected.norm(), name
