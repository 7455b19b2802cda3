"""Whether a text is in another language than English, by its function words and its letters.

A language identifier must name some language for anything, and so takes keywords, code and tables
for foreign. Here only words that English lacks count, and in doubt a text is English.
"""

# ruff: noqa: RUF001

import re
import unicodedata
from collections.abc import Collection, Iterable
from itertools import filterfalse

MIN_SHARE = 0.12  # of a text's words, that are plainly foreign
MIN_IN_PASSAGE = 2  # different such words
ABBREVIATION_CHARS = 3

# Neither list has what is common in both English and another language, such as "in" or "was".
_ENGLISH = """
    about and any are be been but by can could did does for from get has have how if into is it
    its many mean means much must my not of or our should than that the their there these they
    this to use we were what when where which who why with would you your"""
# Of languages in Latin letters. Most of those with an accent need no listing.
_FOREIGN = """
    aan aber adalah alla alle ama anche ang ao apa att au auch auf aus avec avoir bei beim bir bu
    cada ce cela ces cette che cho como con cosa czy da daha dal dalam dalla dan dans dari das
    dass de debe degli dei del della delle dello dem den dengan der des desde det deze di die
    diese dieser din dit dla doit du durch een egy ei ein eine einem einen einer eines el elle
    eller em en entre es essa esse essere est esta este et ett foi fue fueron für gibi gibt gli
    haben har hasta hatte hay hebben heeft het hogy hur ich ik ikke il ile im ini inte isso ist
    itu ja jag jak jako je jeg jest joka jsem jsou kadar kan kann katika kein keine khi kim kwa
    la las le les leur lo los lub maar mais mga mit muito muss muy na naar nach nas ne nebo nel
    nella nem neyi nicht nie niet noch nous nur och od oder og olan olarak oli onde ook oraz ovat
    pada para pas pela pelo pero peut po pode por pour przez puede puedo på qual que questa
    questo qui se sein seine ser sera seu si sich sie sind sobre som sono sonra sont sowie sua
    sul sulla sur sus también te tem tidak tiene trong uit uma un una und une unter untuk vad ve
    vem veya viel viele viene vom von voor vor vous wa wem wen wenn wer werd werden wir wird wo
    wordt wurde wurden ya yang zich zijn zu zum zur zwischen à är è é über"""
# These open a question, or end it.
_ASKING = """
    bagaimana berapa combien cual cuando cuanto cuantos cuál cuándo cuántas cuánto cuántos czy
    cómo donde dónde gdzie gì hangi hangisi hoeveel hva hvad hvem hvor hvordan kapan kaç kdo kdy
    kiedy kimdi kimdir kto kuinka kuka milloin nasıl nedir nelerdi nelerdir nerede neredeydi
    neydi où perché pourquoi quale quali quand quando quanti quanto quel quelle quelles quels
    quem quien quién qué siapa vilken waar waarom wann wanneer warum welche welchem welchen
    welcher welches welke weshalb wessen wie wieso wieviel wodurch wofür woher wohin womit woran
    worauf woraus worin worüber wovon wozu"""
ENGLISH, ASKING = frozenset(_ENGLISH.split()), frozenset(_ASKING.split())
FOREIGN = frozenset(_FOREIGN.split()) | ASKING

_CODE = re.compile(r"```.*?(?:```|\Z)|`[^`\n]*`", re.DOTALL)
_QUOTED = re.compile(r"""["“„«「][^"“”«»「」\n]*["“”»」]|(?<!\w)['‘][^'‘’\n]*['’](?!\w)""")
_UNSPACED = re.compile(r"[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]{1,2}")
_SYMBOL = re.compile(r"[A-Za-z]*[\u0391-\u03c9][A-Za-z]*")  # a variable or a unit, such as μs
_PARTICLES = re.compile(  # within a name, as in Jan van der Berg
    r"\b([A-ZÀ-Þ]\w+)(?: (?:d[aeiu]|del(?:la)?|de[nr]|el|l[ae]|l[ao]s|v[ao]n|zu))+(?= [A-ZÀ-Þ])"
)
_PUNCTUATION = "\"'()*,.:;!?¡¿«»‘’“”„،؟।"


def is_foreign(passage: str) -> bool:
    words = _words(_PARTICLES.sub(r"\1", passage))
    foreign = _foreign_words(words)
    # Two letters may be a language's code, in a list of them.
    telling = {word for word in foreign if len(word) > 2 or not word.isascii()}
    return len(telling) >= MIN_IN_PASSAGE and _prevail(foreign, words)


def is_foreign_question(question: str, passages: Iterable[str]) -> bool:
    """What it quotes says nothing of its language, and nor do the words of English `passages`."""
    if question.lstrip().startswith("¿"):
        return True
    words = _words(_QUOTED.sub(" ", question))
    if not _prevail(foreign := {*_foreign_words(words)}, words):
        return False
    known = {word.lower() for it in filterfalse(is_foreign, passages) for word in _words(it)}
    foreign -= known
    is_asked = not ASKING.isdisjoint(words[:2] + words[-1:])
    # Words as short as "mit" and "des" may be abbreviations, so some longer one must be unknown.
    unknown = {word.lower() for word in words} - known - ENGLISH
    is_telling = any(len(word) > ABBREVIATION_CHARS or not word.isascii() for word in unknown)
    return _prevail(foreign, words) and (is_asked or (len(foreign) > 1 and is_telling))


def without_function_words(question: str) -> str:
    """Those of its own language. It stays whole if it has no others."""
    common = FOREIGN if is_foreign_question(question, ()) else ENGLISH
    kept = (
        token
        for at, token in enumerate(question.split())
        if (token if at else token.lower()).strip(_PUNCTUATION) not in common
    )
    return " ".join(kept) or question


def _words(text: str) -> list[str]:
    """Of its prose: no code, numbers, symbols, paths or identifiers. A name keeps its capital."""
    text = _UNSPACED.sub(r" \g<0> ", _CODE.sub(" ", unicodedata.normalize("NFKC", text)))
    words, opens_sentence = [], True
    for token in text.split():
        word = token.strip(_PUNCTUATION)
        is_word = word.isalpha() or all(unicodedata.category(it)[0] in "LM" for it in word)
        if word and is_word and not _SYMBOL.fullmatch(word):
            is_plain = (opens_sentence and word.istitle()) or word.lower() in ENGLISH
            words.append(word.lower() if is_plain else word)
        opens_sentence = token[-1] in ".?!"
    return words


def _foreign_words(words: list[str]) -> list[str]:
    """English borrows the accents of Latin-1, as in "crème brûlée": alone, they do not count."""
    found = [it for it in words if it in FOREIGN or (not it.isascii() and it == it.lower())]
    return found if any(it in FOREIGN or max(it) > "\xff" for it in found) else []


def _prevail(foreign: Collection[str], words: list[str]) -> bool:
    english = sum(word in ENGLISH for word in words)
    return len(foreign) > 2 * english and len(foreign) >= MIN_SHARE * len(words)
