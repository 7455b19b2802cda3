"""A new model, before any training."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from statecache.model.config import EMBEDDINGS, Config
from statecache.model.families.mamba2 import mamba2_config
from statecache.model.folder import write_model
from statecache.model.tokenizer import TOKENIZER_FILE, Prompts
from statecache.settings import Overrides, Values
from statecache.train.circuit import wire
from statecache.train.embeddings import initial_embeddings, mark_frame
from statecache.train.lanes import Lanes
from statecache.train.recipe import NewModel
from statecache.train.sources import LoadedSource
from statecache.train.vocabulary import train_tokenizer

TOKENIZER_RECORDS = 20_000  # from each source
COUNTED_TEXTS = 5_000  # for how rare each token is


def write_seed(
    folder: Path, shape: NewModel, sources: Sequence[LoadedSource], settings: Values, seed: int
) -> None:
    rng, frame, config = np.random.default_rng(seed), Overrides().resolve(settings), _config(shape)
    folder.mkdir(parents=True, exist_ok=True)
    records = [record for source in sources for record in source.sample(TOKENIZER_RECORDS)]
    passages = [passage.text for record in records for passage in record.passages]
    texts = passages + [asked.question for record in records for asked in record.questions[:2]]
    texts += [frame.separator, frame.template.replace("{question}", "")] * len(records)
    tokenizer = train_tokenizer(texts, shape.vocab_size, folder / TOKENIZER_FILE)

    sample = passages[:: len(passages) // COUNTED_TEXTS + 1]
    lanes, donor = Lanes(config.d_model), shape.embeddings_from
    embeddings = initial_embeddings(tokenizer, sample, donor, config.vocab_size, lanes, rng)
    if shape.pointer_layers:
        mark_frame(embeddings, Prompts(tokenizer, frame), lanes, rng)
    tensors = wire(config, shape, rng)
    tensors[EMBEDDINGS] = embeddings
    halved = {name: tensor.astype(np.float16) for name, tensor in tensors.items()}
    write_model(folder, config, halved, tokenizer, settings)


def _config(shape: NewModel) -> Config:
    return mamba2_config(
        shape.d_model,
        shape.layers,
        shape.vocab_size,
        heads=shape.expand * shape.d_model // shape.head_dim,
        head_dim=shape.head_dim,
        d_state=shape.d_state,
        groups=shape.groups,
    )
