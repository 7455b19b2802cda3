"""The `mamba-ssm` back end against the reference: on a GPU, or else under Triton's interpreter."""

import contextlib
import importlib.util
import sys

import numpy as np
import pytest
import torch
from support import edit_tensors, random_state, random_tokens, tiny, unpack

from statecache.codec.packing import pack
from statecache.compose.mixing import add_up, compose
from statecache.engine.nn import packing
from statecache.engine.nn.engine import TorchEngine
from statecache.engine.plan import TRITON_MODULES
from statecache.model.state import Recurrent
from statecache.model.synthetic import write_random_weights

if not all(map(importlib.util.find_spec, TRITON_MODULES)):
    pytest.skip("Triton and mamba-ssm are not installed", allow_module_level=True)

from statecache.engine.nn.fused import borrowed, kernels
from statecache.engine.nn.fused.engine import FusedEngine

# The interpreter is slow, so the model is as small as it can be. No size is a power of two.
SMALL = {"d_model": 24, "heads": 2, "head_dim": 24, "d_state": 12}
BLOCK = 32
TOLERANCE = 5e-3 if torch.cuda.is_available() else 1e-4  # a GPU scans float32 as TF32

# The interpreter also computes the lanes that a mask then drops.
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")


@pytest.fixture
def engines(tmp_path, device, monkeypatch):
    """Makes the engine under test, and the reference on the CPU."""
    monkeypatch.setattr(borrowed, "BLOCK_TOKENS", BLOCK)
    if device == "cpu":  # mamba-ssm selects the GPU of its inputs
        monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)

    def make(edit=None, **changes):
        weights = write_random_weights(tmp_path, tiny(**SMALL | changes))
        if edit:
            edit_tensors(tmp_path, edit)
        fused = FusedEngine(weights, device, "fp32", 1)
        assert fused.backend == "mamba-ssm"
        # The plain blocks must not be what runs.
        monkeypatch.setattr(fused.model, "forward", None)
        return fused, TorchEngine(weights, "cpu", "fp32", 1)

    return make


def assert_close(actual, expected, name="", tolerance=TOLERANCE):
    assert actual.shape == expected.shape, name
    assert np.linalg.norm(actual - expected) <= tolerance * np.linalg.norm(expected), name


def assert_same_reads(fused, reference, lengths):
    batch = [random_tokens(length, seed=length) for length in lengths]
    starts = [random_state(fused.config, seed) for seed in range(len(batch))]
    for states in zip(fused.read(batch, starts), reference.read(batch, starts), strict=True):
        for name, actual, expected in zip(
            Recurrent._fields, *(s.recurrent for s in states), strict=True
        ):
            assert_close(actual, expected, name)


def assert_same_streams(fused, reference, lengths):
    streams = [engine.stream(random_state(fused.config)) for engine in (fused, reference)]
    for seed, length in enumerate(lengths):
        assert_close(*(stream.feed(random_tokens(length, seed), length) for stream in streams))
        assert_close(*(stream.summary() for stream in streams))


def test_a_ragged_batch_with_lengths_of_one_and_around_a_block(engines):
    assert_same_reads(*engines(), lengths=[1, BLOCK - 1, BLOCK + 1])


def test_long_input_is_read_in_slices_even_after_a_row_has_ended(engines):
    fused, reference = engines(layers=1)
    fused.slice_tokens = 16
    assert_same_reads(fused, reference, lengths=[2, 20])


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"groups": 2, "heads": 4, "head_dim": 6}, id="two groups"),
        pytest.param({"dt_min": 0.06, "dt_max": 0.09}, id="a dt limit that binds"),
        pytest.param({"conv_bias": False, "d_conv": 2, "tied": False}, id="short conv, no bias"),
    ],
)
def test_a_scan_then_a_step(engines, changes):
    assert_same_streams(*engines(layers=1, **changes), lengths=[5, 1])


def test_a_stream_keeps_every_layer_of_its_memory(engines):
    assert_same_streams(*engines(), lengths=[1, 2, 1])


def test_decays_of_exactly_zero_and_one(engines):
    def extremes(tensors):
        tensors["backbone.layers.0.mixer.A_log"][:] = (20, -20)

    assert_same_streams(*engines(extremes, layers=1), lengths=[BLOCK, 1])


def test_streams_that_take_turns_keep_their_own_memory(engines, monkeypatch):
    monkeypatch.setattr("statecache.engine.nn.fused.engine.WIDTHS", (1,))
    fused, reference = engines(layers=1)
    pairs = [[e.stream(random_state(fused.config, n)) for e in (fused, reference)] for n in (0, 1)]
    for turn, tokens in [(0, [5]), (1, [6]), (1, [7, 8]), (0, [9]), (1, [10])]:
        assert_close(*(stream.feed(tokens) for stream in pairs[turn]))


@pytest.mark.parametrize("codec", ["int8", "fp16"])
def test_encoded_chunks_and_their_mixture(engines, codec):
    fused, reference = engines(layers=2 if codec == "int8" else 1)
    chunks, prefix = [random_tokens(2), random_tokens(9)], random_state(fused.config)
    readings, expected = (list(e.encode(chunks, prefix, codec)) for e in (fused, reference))
    for actual, wanted in zip(readings, expected, strict=True):
        assert_close(actual.summary, wanted.summary)
        assert {n: (a.dtype, a.shape) for n, a in actual.packed.items()} == {
            n: (a.dtype, a.shape) for n, a in wanted.packed.items()
        }
        for parts in zip(*(unpack(it.packed).recurrent for it in (actual, wanted)), strict=True):
            assert_close(*parts, tolerance=0.01)  # a value may round the other way

    mixture = compose("picaso-r", [r.packed for r in readings], np.float32([1, 2]), prefix)
    assert_close(
        fused.stream(mixture).memory.states.ssm[0].cpu().numpy(),
        add_up(mixture).recurrent.ssm,
        "",
        1e-6,
    )


def test_the_quantising_kernel_gives_the_bytes_of_the_codec(device):
    state = random_state(tiny(**SMALL))
    state.recurrent.ssm[0, 0, :, :3] *= np.float32([0, 1e-42, 1e30])
    state.recurrent.ssm[1, 0, :4, 0] = (127, 0.5, 1.5, -2.5)  # ties
    expected, ssm = pack(state, "int8"), torch.tensor(state.recurrent.ssm, device=device)
    values, scales = map(torch.zeros_like, packing.quantize(ssm))
    kernels.quantize(ssm, values, scales)
    np.testing.assert_array_equal(values.cpu(), expected["ssm"])
    np.testing.assert_array_equal(scales.cpu(), expected["ssm_scale"])

    ssm[0, 1, 3, 4] = torch.nan
    kernels.quantize(ssm, values, scales)
    assert packing.are_finite({"ssm_scale": scales}).tolist() == [False, True]


def test_the_package_is_left_for_others_to_import_whole(monkeypatch):
    assert "mamba_ssm.ops.triton.ssd_chunk_scan" not in sys.modules
    monkeypatch.setitem(sys.modules, "mamba_ssm", theirs := object())
    with borrowed.bare_package():
        assert sys.modules["mamba_ssm"] is not theirs
    assert sys.modules["mamba_ssm"] is theirs
