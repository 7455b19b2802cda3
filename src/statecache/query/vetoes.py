"""Why a question is declined however confident the model is. `--min-confidence 0` vetoes none."""

from collections.abc import Sequence
from typing import NamedTuple

from statecache.answer import FOREIGN_PASSAGE, FOREIGN_QUESTION, SMALL_TALK
from statecache.corpus.language import is_foreign, is_foreign_question
from statecache.decode.answer_generator import Reply
from statecache.query.follow_up import Thread
from statecache.query.wording import is_small_talk
from statecache.settings import Settings
from statecache.store.chunks import Chunk


class Veto(NamedTuple):
    reason: str | None = None  # without one, the documents just do not seem to answer


def veto_question(settings: Settings, question: str) -> Veto | None:
    """Searched for, "hello" and "thanks" would find an example or the credits, and quote them."""
    return Veto(SMALL_TALK) if settings.min_confidence and is_small_talk(question) else None


def veto_reply(
    settings: Settings, thread: Thread, reply: Reply, chunks: Sequence[Chunk]
) -> Veto | None:
    """`chunks` are in the order that the reply's quote refers to, and else best first."""
    if not (settings.min_confidence and chunks):
        return None
    best = chunks[reply.quote.source if reply.quote else 0]
    if settings.english_only:  # the model's confidence means little in other languages
        if is_foreign(best.full_text):
            return Veto(FOREIGN_PASSAGE)
        if is_foreign_question(thread.question, (chunk.full_text for chunk in chunks)):
            return Veto(FOREIGN_QUESTION)
    return Veto() if reply.quote and thread.only_repeats(reply.text, best) else None
