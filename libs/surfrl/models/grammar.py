"""Which tokens a regular expression allows. Sampler and learner get their masks from here alone."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer
from llguidance.hf import from_tokenizer

from surfrl.errors import InputError, RunError
from surfrl.models.tokens import Ints

MAX_GRAMMAR_LENGTH = 100_000

Allowed = Ints | None  # token ids in rising order; None allows all


class Cursor:
    """A place in a reply."""

    def __init__(self, matcher: LLMatcher | None) -> None:
        self._matcher = matcher

    def allowed(self) -> Allowed:
        return None if self._matcher is None else _set_bits(self._matcher.compute_bitmask())

    def advance(self, token: int) -> None:
        if self._matcher is not None and not self._matcher.consume_token(token):
            raise RunError(
                f"Token {token} was sampled, but the grammar forbids it there. "
                "The engine must apply the grammar with llguidance."
            )


class Grammars:
    def __init__(self, tokenizer: Any, vocabulary_size: int) -> None:
        self._source, self._size = tokenizer, vocabulary_size
        self._compiled = functools.lru_cache(256)(self._compile)

    def prepare(self) -> None:
        """Indexes the vocabulary now. That second or so would hold up the first reply."""
        self.start(".")

    def start(self, pattern: str) -> Cursor:
        """The start of a reply that must match `pattern`; the empty pattern allows anything."""
        return Cursor(self._compiled(pattern).deep_copy() if pattern else None)

    def masks(self, pattern: str, reply: Sequence[int]) -> list[Allowed]:
        """What was allowed at each token of a reply."""
        cursor, masks = self.start(pattern), []
        for token in reply:
            allowed = cursor.allowed()
            masks.append(allowed)
            if not (is_forced(allowed) and token == self._source.eos_token_id):
                cursor.advance(token)
        return masks

    def spell(self, pattern: str, text: str) -> list[int] | None:
        """Ids for the text that the pattern allows, with the end token; None if it does not match.

        They are the tokeniser's own wherever those are allowed. Where the grammar forces bytes it
        may allow only another cut, and then the longest allowed token is taken.
        """
        cursor, rest = self.start(pattern), text.encode()
        ids: list[int] = []
        while rest:
            allowed = cursor.allowed()
            assert allowed is not None
            token = self._tokenizer.tokenize_bytes(rest)[0]
            if token not in allowed or not rest.startswith(self._bytes(token)):
                fitting = [each for each in allowed.tolist() if rest.startswith(self._bytes(each))]
                token = max(fitting, key=lambda each: len(self._bytes(each)), default=-1)
            if token < 0 or not self._bytes(token):
                return None
            cursor.advance(token)
            ids.append(token)
            rest = rest[len(self._bytes(token)) :]
        allowed, end = cursor.allowed(), self._source.eos_token_id
        return [*ids, end] if allowed is not None and end in allowed else None

    def _bytes(self, token: int) -> bytes:
        return self._tokenizer.decode_bytes([token])

    @functools.cached_property
    def _tokenizer(self) -> LLTokenizer:
        return from_tokenizer(self._source, self._size)

    def _compile(self, pattern: str) -> LLMatcher:
        if len(pattern) > MAX_GRAMMAR_LENGTH:
            raise InputError(f"A grammar may have at most {MAX_GRAMMAR_LENGTH:,} characters.")
        matcher = LLMatcher(self._tokenizer, LLMatcher.grammar_from_regex(pattern), log_level=0)
        if matcher.is_error():
            raise InputError(f"The grammar is no regular expression: {matcher.get_error()[:200]}")
        return matcher


def is_forced(allowed: Allowed) -> bool:
    return allowed is not None and len(allowed) == 1


@functools.lru_cache(256)  # free text repeats one large mask, which is then held once
def _set_bits(mask: bytes) -> Ints:
    return np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little"))
