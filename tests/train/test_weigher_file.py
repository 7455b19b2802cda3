import numpy as np
import pytest
import safetensors.numpy

from statecache.compose.relevance import from_logits, router_logits, static_logits
from statecache.errors import ModelError
from statecache.model.weigher import WEIGHER_FILE, Router, Weigher, read_weigher, write_weigher

WIDTH = 6


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


ROUTER = Router(normal(128, WIDTH), normal(128, WIDTH, seed=1), np.array(14, np.float32))
STATIC = normal(WIDTH)
LEXICAL = Router(*normal(2, WIDTH, WIDTH).astype(np.float16), np.array(3, np.float32))


@pytest.mark.parametrize(
    "weigher",
    [Weigher(ROUTER, STATIC, LEXICAL), Weigher(ROUTER), Weigher(static=STATIC), Weigher()],
)
def test_a_weigher_replaces_the_last_and_is_read_as_written(tmp_path, weigher):
    write_weigher(tmp_path, Weigher(ROUTER, -STATIC))
    write_weigher(tmp_path, weigher)
    np.testing.assert_equal(read_weigher(tmp_path, WIDTH), weigher)


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        (b"torn", "cannot read"),
        ({"chunk": ROUTER.chunk}, "holds chunk, but"),
        ({**ROUTER._asdict(), "lexical.chunk": LEXICAL.chunk}, "lexical.chunk, question, but"),
        ({"static": normal(WIDTH + 1)}, r"needs float32 \(6,\)"),
        ({"static": STATIC.astype(np.float16)}, "is float16"),
        ({"static": STATIC * np.nan}, "not finite"),
    ],
)
def test_a_bad_weigher_is_explained(tmp_path, content, phrase):
    content = safetensors.numpy.save(content) if isinstance(content, dict) else content
    (tmp_path / WEIGHER_FILE).write_bytes(content)
    with pytest.raises(ModelError, match=phrase):
        read_weigher(tmp_path, WIDTH)


def test_the_router_is_a_softmax_of_cosines_in_numpy_and_in_torch():
    import torch

    chunks, question = normal(5, WIDTH, seed=2), normal(WIDTH, seed=3)
    keys, query = torch.tensor(chunks @ ROUTER.chunk.T), torch.tensor(ROUTER.question @ question)
    expected = (14 * torch.cosine_similarity(keys, query)).softmax(0)
    for convert in (np.asarray, torch.tensor):
        logits = router_logits(Router(*map(convert, ROUTER)), convert(chunks), convert(question))
        np.testing.assert_allclose(from_logits(logits), expected, rtol=1e-4)


def test_static_weights_ignore_the_size_of_a_summary():
    logits = static_logits(STATIC, np.stack([STATIC, 50 * STATIC, -STATIC]))
    np.testing.assert_allclose(logits / np.linalg.norm(STATIC), [1, 1, -1], rtol=1e-5)
