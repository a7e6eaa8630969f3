"""From a batch of examples to the minibatches and micro-batches of each rank."""

import bisect
import functools
import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from surfrl.errors import InputError
from surfrl.models.grammar import Allowed, is_forced
from surfrl.models.packing import prefix_order
from surfrl.models.processor import Processor
from surfrl.models.tokens import Picture, Prompt, Tokens, shared_length
from surfrl.v1.common_pb2 import Sample
from surfrl.v1.learner_pb2 import Example


@dataclass(frozen=True)
class Choice:
    """A token of a reply for which there was more than one option."""

    after: int  # the position whose state predicts it
    token: int
    allowed: Allowed
    logprob: float  # the sampler's


@dataclass(frozen=True)
class Item:
    """An example, ready for the model. Its masks are made only on the rank that trains on it."""

    whole: Tokens  # the prompt and the reply
    logprobs: Sequence[float]  # the sampler's, for each token of the reply
    masks: Callable[[], list[Allowed]]  # likewise
    temperature: float = 1.0
    advantage: float = 0.0
    version: int | None = None  # that sampled it; None if another policy wrote it

    @functools.cached_property
    def choices(self) -> list[Choice]:
        start = len(self.whole) - len(self.logprobs)
        return [
            Choice(start - 1 + n, int(self.whole.ids[start + n]), allowed, self.logprobs[n])
            for n, allowed in enumerate(self.masks())
            if not is_forced(allowed)
        ]

    @functools.cached_property
    def tokens(self) -> Tokens:
        """Up to the last choice. What follows it has no gradient."""
        return self.whole[: self.choices[-1].after + 1 if self.choices else 0]


def images_of(example: Example) -> list[str]:
    parts = [part for message in example.prompt for part in message.parts]
    return [*example.sample.images, *(part.image for part in parts if part.HasField("image"))]


def make_item(example: Example, processor: Processor, pictures: Mapping[str, Picture]) -> Item:
    if not math.isfinite(example.advantage):
        raise InputError("An example needs a finite advantage.")
    if not example.HasField("sample"):
        return _rendered_item(example, processor, pictures)
    sample = example.sample
    reply = list(sample.token_ids)
    processor.check_ids(reply)
    if len(sample.logprobs) != len(reply) or not all(map(math.isfinite, sample.logprobs)):
        raise InputError("An example needs a finite log-probability for each token.")
    too_long = len(sample.prompt_ids) > processor.settings.max_prompt_tokens
    if not 0 < sample.temperature < math.inf or too_long:
        raise InputError("An example needs a temperature above 0, and a prompt within the limit.")
    prompt = Prompt(tuple(sample.prompt_ids), tuple(pictures[each] for each in sample.images))
    kept = _kept(sample, processor)
    return Item(
        processor.tokens(prompt).extended(reply),
        list(sample.logprobs),
        lambda: kept or processor.grammars.masks(sample.grammar, reply),
        sample.temperature,
        example.advantage,
        sample.version,
    )


def _kept(sample: Sample, processor: Processor) -> list[Allowed]:
    """What top_k and top_p left at each token. They are the sampler's, since rounding or an update
    could put the sampled token outside the learner's own."""
    if not sample.kept_counts:
        return []
    counts, ids = list(sample.kept_counts), list(sample.kept_ids)
    processor.check_ids(ids)
    ends = itertools.accumulate(counts)
    kept = [ids[end - count : end] for count, end in zip(counts, ends, strict=True)]
    fitting = len(kept) == len(sample.token_ids) and sum(counts) == len(ids)
    if not fitting or any(t not in among for t, among in zip(sample.token_ids, kept, strict=True)):
        raise InputError("Each sampled id must be among its kept_ids.")
    return [np.unique(np.array(among, np.int64)) for among in kept]


def _rendered_item(example: Example, processor: Processor, pictures: Mapping[str, Picture]) -> Item:
    """Another policy's step, with the prompt and the masks that this policy would have had."""
    if not example.prompt or not all(message.parts for message in example.prompt):
        raise InputError("An example needs a sample, or a prompt with parts and its reply.")
    prompt = processor.prompt(example.prompt, pictures)
    reply, grammar = processor.reply_ids(example.reply, example.grammar)
    return Item(
        processor.tokens(prompt).extended(reply),
        [0.0] * len(reply),
        lambda: processor.grammars.masks(grammar, reply),
        advantage=example.advantage,
    )


def minibatches(examples: Sequence[Example], count: int) -> list[list[int]]:
    """The examples' indices, with the groups dealt out in turn."""
    turns = {group: n for n, group in enumerate(dict.fromkeys(each.group for each in examples))}
    dealt: list[list[int]] = [[] for _ in range(min(count, len(turns)))]
    for index, example in enumerate(examples):
        dealt[turns[example.group] % len(dealt)].append(index)
    return dealt


def micro_batches(
    items: Sequence[Item], limit: int, share: bool, ranks: int
) -> list[list[list[Item]]]:
    """For each rank as many micro-batches, some perhaps empty, with like token counts."""
    if ranks == 1:
        items = [item for item in items if item.choices]
    # Several ranks plan with whole replies, so that none needs the masks of another's items.
    sequences = [item.tokens if ranks == 1 else item.whole for item in items]
    order = prefix_order(sequences)
    added = [len(sequences[index]) for index in order]  # to those of the sequence before
    for place in range(1, len(order) if share else 0):
        added[place] -= shared_length(*(sequences[i].keys for i in order[place - 1 : place + 1]))
    lengths = [len(sequences[index]) for index in order]
    runs = _cut(lengths, added, limit)
    if ranks > 1:
        # Ranks wait for each other at every layer, so the same rounds are filled evenly.
        places = math.ceil(len(runs) / ranks) * ranks
        least = bisect.bisect_left(
            range(limit), True, key=lambda each: len(_cut(lengths, added, each)) <= places
        )
        runs = _cut(lengths, added, least)
    runs.sort(key=lambda run: -run.tokens)  # those of like size go in the same round
    batches = [[items[order[place]] for place in run.places] for run in runs]
    batches += [[] for _ in range(-len(batches) % ranks)]
    return [batches[rank::ranks] for rank in range(ranks)]


@dataclass
class _Run:
    places: list[int]
    tokens: int


def _cut(lengths: Sequence[int], added: Sequence[int], limit: int) -> list[_Run]:
    """Runs of neighbouring sequences with about `limit` tokens, each shared prefix counted once."""
    runs: list[_Run] = []
    for place, (length, extra) in enumerate(zip(lengths, added, strict=True)):
        # A cut where the prompts part costs little; one inside a group computes its prompt twice.
        room = 1.25 * limit if 8 * extra < length else limit
        # A long sequence needs its room anyway, so the earlier steps of its episode come along.
        room = max(room, length + limit / 4)
        if runs and (runs[-1].tokens + extra <= room or not extra):
            runs[-1].places.append(place)
            runs[-1].tokens += extra
        else:
            runs.append(_Run([place], length))
    return runs
