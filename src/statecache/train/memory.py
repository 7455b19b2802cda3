"""How much memory a run will need, so that one that cannot fit is known before it starts."""

import os
from typing import NamedTuple

import torch
from torch import Tensor

from statecache.engine.nn.model import by_layer
from statecache.model.state import zero_state
from statecache.progress import human_bytes
from statecache.settings import Settings
from statecache.store.shard_files import size_of
from statecache.train.batches import chunks_in_batch
from statecache.train.objective import autocast
from statecache.train.recipe import Recipe
from statecache.train.student import Student

PROBE_TOKENS = 64  # one block of the scan
FLOAT_BYTES = 4
LOGIT_COPIES = 3  # the logits, their log-softmax, and a gradient
STATE_COPIES = 4  # a state as it is made, as it is laid out for the sum, and the gradient of each


class Estimate(NamedTuple):
    """In bytes, for the largest pool of the recipe."""

    weights: int
    optimiser: int  # with the gradients
    activations: int

    def __str__(self) -> str:
        parts = ", ".join(f"{name} {human_bytes(size)}" for name, size in self._asdict().items())
        return f"about {human_bytes(sum(self))} ({parts})"


def estimate_memory(student: Student, recipe: Recipe, settings: Settings) -> Estimate:
    model, shape, pool = student.model, recipe.batches, recipe.largest_pool
    recurrent, attended = zero_state(model.config, settings.chunk_tokens)
    keys = sum(size_of(run.parts) for run in attended.runs)
    state = sum(part.nbytes for part in recurrent or ())
    token, logits = _bytes_kept_per_token(student), FLOAT_BYTES * model.config.vocab_size

    # Without gradients, only one layer's activations are alive at a time.
    chunk = settings.chunk_tokens * token // (1 if recipe.learns_to_read else model.config.layers)
    chunk += settings.chunk_tokens // 2 * LOGIT_COPIES * logits if recipe.language_loss else 0
    chunks = chunks_in_batch(recipe, pool)
    read = min(chunks, recipe.chunks_at_once or chunks)
    if recipe.objective == "concat":
        read = shape.questions * (1 if recipe.chunks_at_once else pool)
    pooled = recipe.objective == "concat" or settings.compose == "max"
    passes = 2 if "router" in recipe.weighers.kinds else 1
    question = shape.question_tokens * (passes * token + LOGIT_COPIES * logits // 2)
    question += state * (STATE_COPIES + pooled * pool) + STATE_COPIES * pool * keys
    return _estimate(
        student, read * (chunk + STATE_COPIES * (state + keys)) + shape.questions * question
    )


def estimate_reading(student: Student, tokens: int) -> Estimate:
    """For a batch that is plain text, of which half is scored."""
    logits = LOGIT_COPIES * FLOAT_BYTES * student.model.config.vocab_size
    return _estimate(student, tokens * (_bytes_kept_per_token(student) + logits // 2))


def _estimate(student: Student, activations: int) -> Estimate:
    learning = sum(parameter.nbytes for parameter in student.learning().values())
    return Estimate(
        weights=sum(parameter.nbytes for parameter in student.model.parameters()),
        optimiser=3 * learning,
        activations=activations,
    )


def device_memory(device: str) -> int:
    if device == "cpu":
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return torch.cuda.get_device_properties(device).total_memory


def _bytes_kept_per_token(student: Student) -> int:
    """For the backward pass. It is measured on one block, so it follows that block's code."""
    model = student.model
    block, device, start = model.backbone.layers[0], model.device, model.zero_memory(1)
    memory = start.attended if 0 in model.config.attention_layers else start.recurrent
    weights = {parameter.untyped_storage().data_ptr() for parameter in block.parameters()}
    kept: dict[int, int] = {}

    def note(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        if storage.data_ptr() not in weights:
            kept[storage.data_ptr()] = storage.nbytes()
        return tensor.detach()  # keeps its address taken, with no cycle through the graph

    residual = torch.ones(1, PROBE_TOKENS, model.config.d_model, device=device, requires_grad=True)
    frame = model.frame(torch.tensor([PROBE_TOKENS], device=device), PROBE_TOKENS, start)
    with autocast(model), torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        block(residual, frame, [part.clone() for part in next(by_layer(memory))], True)
    return sum(kept.values()) * model.config.layers // PROBE_TOKENS
