"""Which chunks an answer rests on, by composing their states again with some left out."""

from statecache.arrays import Tokens
from statecache.pipeline.answer import Attribution
from statecache.pipeline.context import Context


def attribute_answer(
    context: Context, chunks: int, prompt: Tokens, answer: Tokens
) -> list[Attribution | None]:
    """For each chunk in composition order. An empty answer rests on nothing."""
    if not answer:
        return [None] * chunks

    def given(only: list[int]) -> float:
        return context.log_likelihood(prompt, answer, only)

    places = range(chunks)
    with_none, with_all = given([]), given(list(places))
    return [
        Attribution(
            leave_one_in=given([at]) - with_none,
            leave_one_out=with_all - given([other for other in places if other != at]),
        )
        for at in places
    ]
