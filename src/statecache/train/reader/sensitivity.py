"""Calibrating the codec `auto` for a reader, by the gradients of its own loss.

A query's pointer reads more from the keys than the next token shows, so the probes that serve other
models (ingest/probes.py) would round away what it needs.
"""

from collections.abc import Sequence

import numpy as np
import torch

from statecache.codec.kv import KVMoments, KVProfile, unrotated
from statecache.progress import Reporter
from statecache.train.reader.dataset import Batch
from statecache.train.reader.model import TrainableReader
from statecache.train.reader.objective import Objective


def profile_reader(
    model: TrainableReader, objective: Objective, batches: Sequence[Batch], reporter: Reporter
) -> KVProfile:
    """A head's sensitivity is the sum of its gradients' outer products: the empirical Fisher."""
    moments, heads = KVMoments(model.base.config), model.heads()
    fisher = {"kv": np.zeros(()), "ssm": np.zeros(())}
    with reporter.task("calibrating the codec", len(batches), "batches") as advance:
        for batch in batches:
            pools, regions = objective.pools(batch.examples, heads)
            memory = [it.requires_grad_() for it in (pools.keys, pools.values, pools.states)]
            loss = objective.losses(batch, heads, pools, regions).total * len(batch.examples)
            gradients = torch.autograd.grad(loss, memory, materialize_grads=True)
            keys, values, states = (it.float().cpu().numpy() for it in gradients)
            for row, example in enumerate(batch.examples):
                moments.add(example.corpus.stored.packed[example.chunks[0]])
                lengths = (len(each.tokens) for each in example.sentences)
                ends = np.cumsum([objective.pools.prefix_tokens, *lengths])
                of_chunks = np.split(keys[:, row], ends, 1)[1:-1]
                of_keys = np.concatenate(
                    [unrotated(it, moments.frequencies) for it in of_chunks], 1
                )
                own = {"kv": np.concatenate([of_keys, values[:, row, ends[0] : ends[-1]]])}
                if heads.state:  # what is coded is a column over its count
                    counts = pools.states[row, :, -1:].detach().cpu().numpy()
                    own["ssm"] = (states[row, :, :-1] * counts).mT
                # Unweighted, a few examples with large gradients would decide.
                weight = 1 / max(float(np.linalg.norm(own["kv"])), 1e-3)
                for name, vectors in own.items():
                    fisher[name] = fisher[name] + weight * vectors.mT @ vectors
            advance(1)
    return moments.profile({name: it.astype(np.float32) for name, it in fisher.items()})
