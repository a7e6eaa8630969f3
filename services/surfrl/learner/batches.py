"""From a batch of examples to the minibatches and micro-batches of each rank."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from surfrl.errors import InputError
from surfrl.models.grammar import Allowed, is_forced
from surfrl.models.packing import prefix_order
from surfrl.models.processor import Processor
from surfrl.models.tokens import Picture, Prompt, Tokens, shared_length
from surfrl.v1.learner_pb2 import Example


@dataclass(frozen=True)
class Choice:
    """A sampled token for which the grammar left more than one option."""

    after: int  # the position whose state predicts it
    token: int
    allowed: Allowed
    logprob: float  # the sampler's


@dataclass(frozen=True)
class Item:
    """An example, ready for the model."""

    tokens: Tokens  # up to the last choice; what follows it has no gradient
    choices: list[Choice]
    temperature: float
    advantage: float
    version: int


def make_item(example: Example, processor: Processor, pictures: Mapping[str, Picture]) -> Item:
    sample = example.sample
    reply = list(sample.token_ids)
    processor.check_ids(reply)
    numbers = [example.advantage, sample.temperature, *sample.logprobs]
    if len(sample.logprobs) != len(reply) or not all(map(math.isfinite, numbers)):
        raise InputError("An example needs a finite advantage, and log-probability for each token.")
    if sample.temperature <= 0 or len(sample.prompt_ids) > processor.settings.max_prompt_tokens:
        raise InputError("An example needs a temperature above 0, and a prompt within the limit.")
    prompt = Prompt(tuple(sample.prompt_ids), tuple(pictures[each] for each in sample.images))
    masks = processor.grammars.masks(sample.grammar, reply)
    choices = [
        Choice(len(prompt.ids) - 1 + index, reply[index], allowed, sample.logprobs[index])
        for index, allowed in enumerate(masks)
        if not is_forced(allowed)
    ]
    tokens = processor.tokens(prompt).extended(reply)[: choices[-1].after + 1 if choices else 0]
    return Item(tokens, choices, sample.temperature, example.advantage, sample.version)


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
    items = [item for item in items if item.choices]
    ordered = [items[index] for index in prefix_order([item.tokens for item in items])]
    added = [
        len(item.tokens) - (shared_length(item.tokens.keys, last.tokens.keys) if share else 0)
        for last, item in zip(ordered, ordered[1:], strict=False)  # noqa: RUF007
    ]
    added = [len(item.tokens) for item in ordered[:1]] + added
    limit = min(limit, -(-sum(added) // ranks))  # small batches still reach every rank
    sizes: list[int] = []
    batches: list[list[Item]] = []
    for item, extra in zip(ordered, added, strict=True):
        # A cut where the prompts part costs little; one inside a group computes its prompt twice.
        inside = 8 * extra < len(item.tokens) and sizes and sizes[-1] + extra <= 1.25 * limit
        if sizes and (sizes[-1] + extra <= limit or inside or not extra):
            batches[-1].append(item)
            sizes[-1] += extra
        else:
            batches.append([item])
            sizes.append(len(item.tokens))
    # Ranks wait for each other at every layer, so batches of like size go in the same round.
    batches = [batches[index] for index in sorted(range(len(sizes)), key=lambda i: -sizes[i])]
    batches += [[] for _ in range(-len(batches) % ranks)]
    return [batches[rank::ranks] for rank in range(ranks)]
