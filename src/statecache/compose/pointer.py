"""Which sentence answers a question, going by where the question's tokens attend.

Attention in the heads that keep keys is summed by region: region 0 is the prefix, which is the
attention sink, and the others are the chunks' sentences and headings. A small network
turns that into a logit for each. The array API lets training differentiate it.
"""

from typing import NamedTuple

from statecache.arrays import Array, namespace
from statecache.model.reader import Pointer

STATISTICS = 6  # three of a region's attention, and the same of its chunk's
TRAITS = 3  # a constant, log relevance against the best chunk's, and log length
FORMS = ("span", "passage", "yes-no")
SUMMARY_LOGITS = len(FORMS) + 2
POINTING_TOKENS = 32  # the last of a longer question
MIN_ATTENTION = 1e-5
MIN_LOG_RELEVANCE = -8.0
EXCLUDED = -1e4


class Regions(NamedTuple):
    """Each is (..., regions)."""

    chunk: Array  # the number of its chunk; -1 for the prefix
    log_relevance: Array
    tokens: Array
    can_answer: Array  # false for a heading, and for padding


class SummaryLogits(NamedTuple):
    """Logits, read off the residual of the token before an answer."""

    forms: Array  # (..., FORMS): what kind of answer the question asks for
    no_answer: Array  # that the chunks hold none
    supported: Array  # after a quotation: that it answers the question


def summary_logits(pointer: Pointer[Array], summary: Array) -> SummaryLogits:
    xp = namespace(summary)
    unit = summary / xp.sqrt(xp.sum(summary * summary, axis=-1, keepdims=True))
    logits = 4 * unit @ pointer.from_summary[:-1] + pointer.from_summary[-1]
    return SummaryLogits(logits[..., :-2], logits[..., -2], logits[..., -1])


def region_logits(
    pointer: Pointer[Array], attention: Array, shares: Array, regions: Regions, no_answer: Array
) -> Array:
    """(..., regions). That of region 0 stands for no answer.

    attention  (..., query heads, question tokens, regions), the question's last token last
    shares     (..., question tokens): equal, summing to 1, and 0 for padding
    """
    xp = namespace(attention)
    together = xp.astype(regions.chunk[..., None] == regions.chunk[..., None, :], attention.dtype)
    by_chunk = attention @ together[..., None, :, :]
    statistics = xp.concat(
        [*_statistics(attention, shares), *_statistics(by_chunk, shares)], axis=-2
    )
    relevance = xp.clip(regions.log_relevance, min=MIN_LOG_RELEVANCE)
    traits = xp.stack([xp.ones_like(relevance), relevance, xp.log(regions.tokens) - 3], axis=-1)

    weights = xp.reshape(pointer.from_attention, (-1, pointer.from_attention.shape[-1]))
    outputs = statistics.mT @ weights + traits @ pointer.from_traits
    logits = outputs[..., 1] + xp.clip(outputs[..., 2:], min=0) @ pointer.from_hidden
    logits = xp.where(regions.can_answer, logits, EXCLUDED)
    return xp.concat([outputs[..., :1, 0] + no_answer[..., None], logits[..., 1:]], axis=-1)


def _statistics(attention: Array, shares: Array) -> list[Array]:
    """Where the last token looks, where all do, and where any does: (..., heads, regions)."""
    xp, shares = namespace(attention), shares[..., None, None, :]

    def scaled(mass: Array) -> Array:
        return xp.log(mass + MIN_ATTENTION) / 4 + 1.5  # about -1.5 to 1.5

    logs = scaled(attention)
    return [logs[..., -1, :], (shares @ logs)[..., 0, :], scaled((shares @ attention)[..., 0, :])]
