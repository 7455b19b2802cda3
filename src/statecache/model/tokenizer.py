"""Text to token ids and back, and the fixed text that frames chunks and questions."""

import re
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

import tokenizers

from statecache.cache import cached_digest
from statecache.config import Settings
from statecache.errors import ModelError
from statecache.files import digest
from statecache.model.chat import CHAT_FILES, read_chat

TOKENIZER_FILE = "tokenizer.json"


class Tokenizer:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            self._inner = tokenizers.Tokenizer.from_file(str(path))
        except Exception as error:  # the library raises nothing narrower
            raise ModelError(
                f"cannot read {path} ({error}): put the model's {TOKENIZER_FILE} there"
            ) from error
        self._inner.no_padding()
        self._inner.no_truncation()
        beside = (path.with_name(name) for name in CHAT_FILES)
        self.files, self.chat = [path, *filter(Path.is_file, beside)], read_chat(path.parent)
        if self.chat:  # some tokenizers do not mark all of their template's tokens as special
            added = (token.content for token in self._inner.get_added_tokens_decoder().values())
            self._inner.add_special_tokens([*filter(self.chat.uses, added)])
        self._inner.encode_special_tokens = True  # "<|endoftext|>" in a document is only text
        self.size: int = self._inner.get_vocab_size()

    @cached_property
    def digest(self) -> str:
        """Of the parsed tokenizer, so the layout of its file does not count."""
        return cached_digest(self.files, lambda: digest(self._inner.to_str()))

    @cached_property
    def control_ids(self) -> list[int]:
        """Tokens that are not text. Any of them ends an answer."""
        added = self._inner.get_added_tokens_decoder()
        return sorted(token_id for token_id, token in added.items() if token.special)

    @property
    def opening_ids(self) -> list[int]:
        """What the tokenizer itself puts before a text: a BOS token, or nothing."""
        probe = self._inner.encode("a")
        return list(probe.ids[: probe.special_tokens_mask.index(0)]) if self.encode("a") else []

    def encode(self, text: str) -> list[int]:
        return list(self._inner.encode(text, add_special_tokens=False).ids)

    def encode_frame(self, frame: str, question: str = "{question}") -> list[int]:
        """A setting's text, which may name control tokens. A question that is put in it cannot."""
        controls = {str(self._inner.id_to_token(token)): token for token in self.control_ids}
        named = sorted((text for text in controls if text in frame), key=len, reverse=True)
        ids = []
        for piece in re.split(f"({'|'.join(map(re.escape, named))})", frame) if named else [frame]:
            text = piece.replace("{question}", question)
            ids += [controls[piece]] if piece in controls else self.encode(text)
        return ids

    def encode_opening(self, frame: str, question: str = "{question}") -> list[int]:
        """The same for one that begins a sequence. A chat template may bring its own BOS token."""
        ids, opening = self.encode_frame(frame, question), self.opening_ids
        return ids if ids[: len(opening)] == opening else opening + ids

    def encode_all(self, texts: Sequence[str]) -> list[list[int]]:
        encodings = self._inner.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def count(self, text: str) -> int:
        return len(self._inner.encode(text, add_special_tokens=False))

    def encode_with_spans(self, text: str) -> tuple[list[int], list[tuple[int, int]]]:
        """The ids, and where each lies in `text`. Decoding need not give `text` back."""
        encoding = self._inner.encode(text, add_special_tokens=False)
        return encoding.ids, encoding.offsets

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._inner.decode(list(ids)))


class Prompts:
    """The ids that a model reads: prefix, then chunks with their separator, then the question."""

    def __init__(self, tokenizer: Tokenizer, settings: Settings) -> None:
        self.tokenizer = tokenizer
        self.prefix = tokenizer.encode_opening(settings.prefix)
        self.separator = tokenizer.encode_frame(settings.separator)
        self._template = settings.template

    def chunk(self, text: str) -> list[int]:
        return self.tokenizer.encode(text) + self.separator

    def question(self, text: str) -> list[int]:
        return self.tokenizer.encode_frame(self._template, text)
