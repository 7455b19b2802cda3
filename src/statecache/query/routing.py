"""What a router compares: summaries, as in weighted state souping, and pooled embeddings.

The last residual of a frozen model serves to predict the next token, and keeps few of a text's
words. So a router may have a lexical term as well, which needs no stored data and no forward pass.
"""

from collections.abc import Sequence

import numpy as np

from statecache.arrays import Floats
from statecache.engine.chunk_encoder import ChunkEncoder
from statecache.engine.hybrid import HybridEngine
from statecache.engine.interface import Stream
from statecache.model.folder import Model
from statecache.model.state import State, zero_state


def question_summary(encoder: ChunkEncoder, prefix: State, question: str) -> tuple[Floats, int]:
    """With the number of tokens read.

    A reader's frozen base reads it as it does a chunk, so a router outlives the reader's adapter.
    """
    engine, prompts = encoder.engine, encoder.prompts
    stream: Stream
    if isinstance(engine, HybridEngine):
        stream, tokens = engine.base.stream(prefix), prompts.chunk(question)
    else:
        stream, tokens = engine.stream(zero_state(encoder.model.config)), prompts.question(question)
    stream.feed(tokens, last=0)
    return stream.summary(), len(tokens)


def pooled_embeddings(model: Model, texts: Sequence[str]) -> Floats:
    """(texts, d_model). A token counts by the root of its frequency, or a few would dominate."""
    pooled = np.empty((len(texts), model.config.d_model), np.float32)
    for row, text in zip(pooled, texts, strict=True):
        tokens = model.tokenizer.encode(f" {text}")  # the first word is then split like any other
        ids, counts = np.unique(np.array(tokens, np.int64), return_counts=True)
        row[:] = np.sqrt(counts, dtype=np.float32) @ model.weights.head[ids].astype(np.float32)
    return pooled
