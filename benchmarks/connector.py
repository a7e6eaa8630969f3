"""What lets SmolVLM-256M learn from pixels: cloning with its connector frozen, or trained.

The connector is the linear layer between the vision tower and the language model. A run cannot
train it beside adapters, so this has a loop of its own. It scores other training pages.
"""

import argparse
import random
import re
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict

import torch

from surfrl.agent.base import make_agent
from surfrl.config.loading import load_config
from surfrl.coordinator.batches import cloned_examples
from surfrl.coordinator.collecting.warm_start import in_own_words
from surfrl.learner.batches import make_item
from surfrl.runs.datasets import dataset_path, read_successes
from tests.learning import Student

ACTIONS = {"count-sides": "click", "focus-text": "click_at", "click-test": "click_at"}
PAGES, SCORED, BATCH = 200, 40, 8  # the first two for each task
SETTINGS = ["model.dtype=float32", "agent={mode: changes, grammar: true, actions: [click]}"]
# What the trained change of the connector is applied to, given the tower's output and its mean.
INPUTS = {
    "frozen": lambda states, mean: torch.zeros_like(states),
    "raw": lambda states, mean: states,
    "centred": lambda states, mean: states - mean,
    "projected": lambda states, mean: states - states @ torch.linalg.pinv(mean) @ mean,
}


def items_by_task(tasks, config, processor):
    """Positions are rounded to tenths of the page, since further digits are mostly noise."""
    items, pictures = defaultdict(list), {}
    with tempfile.TemporaryDirectory() as scratch:
        command = [sys.executable, "-m", "surfrl.cli", "collect", "explore", "--config", "miniwob"]
        own = [f"run.dir={scratch}/explored", f"collect.episodes={PAGES * len(tasks)}"]
        own += [
            f"tasks={{train: [{', '.join(f'miniwob/{each}' for each in tasks)}], max_steps: 1}}"
        ]
        subprocess.run([*command, *SETTINGS, *own], check=True, capture_output=True)
        for lesson in read_successes(dataset_path(f"{scratch}/explored")):
            task = lesson.episode.task_id.removeprefix("miniwob/")
            settings = config.agent.model_copy(update={"actions": (ACTIONS[task],)})
            agent = make_agent(settings, config.model)
            pictures |= {key: processor.picture(key, png) for key, png in lesson.images.items()}
            (example,) = cloned_examples(in_own_words(lesson, agent, Counter()), agent, 1, 0)
            example.reply = re.sub(r"\d{2,}", lambda n: str(round(int(n[0]), -2)), example.reply)
            items[task].append(make_item(example, processor, pictures))
    return items, list(pictures.values())


@torch.no_grad()
def tower_states(student, pictures):
    """The connector's input for each picture."""
    model, states = student.forward.policy.model.model, {}
    for start in range(0, len(pictures), 16):
        some = pictures[start : start + 16]
        pixels = student.processor.family._pixels(some)
        patches = model.vision_model(pixel_values=pixels).last_hidden_state
        shuffled = model.connector.pixel_shuffle(patches, model.connector.scale_factor)
        states |= {each.digest: own for each, own in zip(some, shuffled, strict=True)}
    return states


def clone(student, training, states, inputs, steps):
    policy = student.forward.policy
    weight = policy.model.model.connector.modality_projection.proj.weight
    shown = [states[each.digest] for item in training for each in item.whole.pictures.values()]
    mean, change = torch.stack(shown).mean(0), torch.zeros_like(weight, requires_grad=True)

    def features(pictures):
        own = torch.stack([states[each.digest] for each in pictures])
        return list((own @ weight.T + inputs(own, mean) @ change.T).unsqueeze(2))

    policy.features, rng = features, random.Random(0)
    adapters = [each for each in policy.parameters() if each.requires_grad]
    groups = [{"params": adapters, "lr": 3e-4}, {"params": [change], "lr": 1e-3}]
    adam = torch.optim.AdamW(groups, weight_decay=0, fused=True)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        adam, lambda step: min(1, (step + 1) / 5, 3 * (1 - step / steps))
    )
    order = []
    for _ in range(steps):
        order += rng.sample(training, len(training)) if len(order) < BATCH else []
        batch, order = order[:BATCH], order[BATCH:]
        adam.zero_grad()
        (-student.forward.scores(batch).logprobs.sum() / BATCH).backward()
        torch.nn.utils.clip_grad_norm_([*adapters, change], 1)
        adam.step()
        schedule.step()


@torch.no_grad()
def chance_of_reply(student, items):
    logprobs = student.forward.scores(items).logprobs.split([len(each.choices) for each in items])
    return torch.stack([each.sum().exp() for each in logprobs]).mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=ACTIONS, default=["count-sides"])
    parser.add_argument("--inputs", nargs="+", choices=INPUTS, default=list(INPUTS))
    parser.add_argument("--steps", type=int, default=60)
    arguments, config = parser.parse_args(), load_config("miniwob", SETTINGS)
    student = Student(config)
    items, pictures = items_by_task(arguments.tasks, config, student.processor)
    states = tower_states(student, pictures)
    training = [item for own in items.values() for item in own[SCORED:]]
    for name in arguments.inputs:
        clone(student := Student(config), training, states, INPUTS[name], arguments.steps)
        chances = {task: chance_of_reply(student, own[:SCORED]) for task, own in items.items()}
        print(f"{name}:", ", ".join(f"{task} {chance:.0%}" for task, chance in chances.items()))


if __name__ == "__main__":
    main()
