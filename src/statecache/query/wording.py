"""What its wording shows of a message: whether it leans on an earlier one, tells, or recalls.

The lists are English. In other languages only length and punctuation show anything.
"""

import re
from collections.abc import Iterator
from typing import NamedTuple

from statecache.corpus.chunker import Span, sentence_spans

STEM_CHARS = 5


def _set_of(*lines: str) -> frozenset[str]:
    return frozenset(" ".join(lines).split())


_PRONOUNS = _set_of(
    "it its they them their theirs that this these those there he him his she her one ones"
)
_COMPARING = _set_of(
    "instead too also else other another again then same afterwards either both anyway otherwise",
    "back still such former latter",
)
_AUXILIARIES = _set_of(
    "is are was were am do does did can could will would should shall may might must have has had",
    "don doesn isn",
)
_INTERROGATIVES = _set_of("what which who whom whose when where why how whats wheres")
_GRAMMAR = (_PRONOUNS | _COMPARING | _AUXILIARIES | _INTERROGATIVES) | _set_of(
    "a an the be been i me my we our you your to of in on for with at by from about as if and or",
    "but so not no s t m d ll ve re get make use need many much long any some",
    "please thanks thank ok okay tell more",
)
_FIRST_PERSON = _set_of("i me my mine we our ours")
_REQUESTS = _set_of("tell show explain list give describe find help define compare summarise say")

# Kana and Han have no spaces. Their ranges are slow to compile, so that waits until they are used.
_WORD = r"[\u3040-\u9fff]{1,2}|[^\W_\u3040-\u9fff]+"
_CONTINUING = re.compile(
    r"(and|but|or|so|then|also|ok(ay)?|(what|how) about|what if|why not|same|even|only|just|not)\b"
)
_DUMMY_PRONOUN = re.compile(
    r"\b(is|are|was|were) there\b|\bthere (is|are|s)\b"
    r"|\bit (possible|ok|okay|safe|true|necessary|allowed|fine) (to|that|for|if)\b"
)
_RECALLING = re.compile(
    r"\b(did|have|had) (i|we) (\w+ )?(say|said|tell|told|mention|mentioned)\b"
    r"|\b(i|we) (ve |had |just )?(said|told you|mentioned|gave you)\b"
    r"|\b(remind me|you (remember|recall))\b"
)
_SEEKING_ADVICE = re.compile(
    r"\b(how (to|do|does|would|can)|why|(can|could) (i|we)|should|fix|(i|to) do)\b"
)
_ASKING = re.compile(
    r"\b(how (to|do|can)|(want|d like|need|trying) to|i want|wonder\w*|tell me|not sure|looking for"
    r"|(do not|don t|dont) (know|see|want)|(am|is|are|can|do|does|should) (i|we|there)|question)\b"
)
# Without a full stop, only the plainest of sentences is taken to tell something.
_TELLING = re.compile(
    r"((actually|also|and|oh|ok|btw|fyi) )?(i|we|my|our|remember|note)\b"
    r"|(\w+ ){1,4}(is|are|was|were|has) "
)
_CLAUSE = re.compile(
    rf"\b(if|once|whether|while|before|unless|check|sure|{'|'.join(_INTERROGATIVES)})\b"
    rf"|, ({'|'.join(_AUXILIARIES)})\b"
)
_SMALL_TALK = re.compile(
    r"((hello|hi|hey)( there)?|good (morning|afternoon|evening|night)|how are you|(good)?bye"
    r"|(many )?(thanks|thank you)( a lot| so much| very much| for (that|the help|your help))?|thx"
    r"|cheers|ok(ay)?|great|cool|perfect|got it|i see|never mind|that (helps|worked))\b ?"
)
_CORRECTING = re.compile(r"\b(actually|now|instead|correction|sorry|renamed)\b")
_QUESTION_MARK = re.compile("[?\N{FULLWIDTH QUESTION MARK}\N{ARABIC QUESTION MARK}¿]+(?!\\w+=)")
_FULL_STOPS = tuple(".!\N{IDEOGRAPHIC FULL STOP}\N{DEVANAGARI DANDA}")


class Cues(NamedTuple):
    """Of a follow-up."""

    continues: bool  # it opens as "and on Windows?" does
    pronoun: float  # 1 if nothing comes before it that it could refer to, then less; 0 if none
    compares: bool  # it has a word such as "instead"
    content_words: int


def cues_of(question: str) -> Cues:
    words = _words(question)
    plain = _DUMMY_PRONOUN.sub("be", " ".join(words)).split()
    first = next((at for at, word in enumerate(plain) if word in _PRONOUNS), None)
    return Cues(
        continues=bool(_CONTINUING.match(" ".join(words))),
        pronoun=0.0 if first is None else 1 / max(1, len(_content(plain[:first]))),
        compares=not _COMPARING.isdisjoint(words),
        content_words=len(_content(words)),
    )


def is_small_talk(message: str) -> bool:
    """Whether it only greets, thanks or takes leave."""
    plain = " ".join(re.findall(r"\w+", message.casefold()))
    return bool(plain) and not _SMALL_TALK.sub("", plain)


def is_recalling(question: str) -> bool:
    """Whether it asks for something that the user said."""
    return bool(_RECALLING.search(" ".join(_words(question))))


def wants_fact(question: str) -> bool:
    """Rather than advice, which the user's account of their own trouble must not pass for."""
    return not (only_tells(question) or _SEEKING_ADVICE.search(" ".join(_words(question))))


def is_personal(question: str) -> bool:
    return not _FIRST_PERSON.isdisjoint(_words(question))


def stems_of(text: str) -> set[str]:
    """Of the words that say what it is about."""
    words = _RECALLING.sub("", " ".join(_words(text))).split()
    words = ["name" if word == "called" else word for word in words]
    return {re.sub(r"(?<=\w{3})(e?[sd]|e|ing)$", "", word)[:STEM_CHARS] for word in _content(words)}


def statements(message: str) -> Iterator[Span]:
    """The sentences that tell something. A question need not end in its mark, or have a verb."""
    for start, end in sentence_spans(message):
        if _QUESTION_MARK.search(sentence := message[start:end]):
            continue  # first, which saves most queries compiling the pattern of a word
        words = _words(sentence)
        opening = next((word for word in words if not _CONTINUING.match(word)), "")
        asks = opening in _INTERROGATIVES or opening in _AUXILIARIES or opening in _REQUESTS
        if asks or len(words) < 3 or is_small_talk(sentence):
            continue
        plain = " ".join(words)
        if not (_ASKING.search(plain) or _RECALLING.match(plain)):
            is_plain = _TELLING.match(plain) and not _CLAUSE.search(sentence.casefold())
            if is_plain or sentence.endswith(_FULL_STOPS):
                yield start, end


def replaces(later: str, earlier: str) -> bool:
    """Whether one statement says the same of the same thing, but for a value."""
    new, old = stems_of(later), stems_of(earlier)
    if _CORRECTING.search(later.casefold()):
        return 2 * len(new & old) >= len(old)
    return 2 * len(new & old) > len(old) and len(new) <= len(old)


def only_tells(message: str) -> bool:
    return [*statements(message)] == sentence_spans(message)


def _words(text: str) -> list[str]:
    return re.findall(_WORD, text.casefold())


def _content(words: list[str]) -> list[str]:
    return [word for word in words if word not in _GRAMMAR]
