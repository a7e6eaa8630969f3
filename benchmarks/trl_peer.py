"""TRL's side of `benchmarks.against_trl`. It runs in TRL's environment.

It has the same prompts, grammar, adapters and optimiser as surfrl, and TRL's fastest settings on a
CPU: no reference model, no recomputation, one generation for each update, all cores. Its prompts
are rendered, and its adapters saved, off the clock.
"""

import asyncio
import io
import json
import sys
import time

import psutil
import torch
import transformers
from datasets import Dataset
from PIL import Image
from trl import GRPOConfig, GRPOTrainer

from benchmarks.pages import Pages
from surfrl.config.loading import load_config
from surfrl.coordinator.rollout.seeds import training_page
from surfrl.models import hardware
from surfrl.models.adapters import adapter_config
from surfrl.models.processor import Processor

config, micro_batch = load_config(sys.argv[1]), int(sys.argv[2])
ours, loop = Processor(config.model), asyncio.new_event_loop()
ours.grammars.prepare()
rollout, folder = config.rollout, config.run.dir
torch.set_num_threads(psutil.cpu_count(logical=False))


async def connect():
    return Pages(config)


pages = loop.run_until_complete(connect())


def row(group):
    task = config.tasks.train[group % len(config.tasks.train)]
    seed = training_page(config.run.seed, group)
    [message], grammar, png = loop.run_until_complete(pages.look(task, seed))
    prompt = [{"role": "user", "content": message.parts[-1].text}]
    image = Image.open(io.BytesIO(png)).convert("RGB")
    return {"prompt": prompt, "image": image, "task": task, "seed": seed, "grammar": grammar}


def page_reward(completion_ids, task, seed, **_):
    async def play():
        episodes = zip(task, seed, map(ours.text, completion_ids), strict=True)
        return await asyncio.gather(*(pages.reward(*each) for each in episodes))

    rewards, size = loop.run_until_complete(play()), rollout.group_size
    groups = [rewards[start : start + size] for start in range(0, len(rewards), size)]
    clock.teaching = sum(len(set(group)) > 1 for group in groups)
    return rewards


class Constrained(GRPOTrainer):
    """TRL takes a grammar only through vLLM, and then only one for all prompts."""

    def _generate_and_score_completions(self, inputs):
        cursors = [ours.grammars.start(each["grammar"]) for each in inputs]
        started, ended, generate = set(), set(), self.model.generate

        def allowed(index, ids):
            if index in started and index not in ended:
                last = int(ids[-1])
                ended.add(index) if last == ours.end_id else cursors[index].advance(last)
            started.add(index)
            return [ours.end_id] if index in ended else cursors[index].allowed().tolist()

        self.model.generate = lambda **kw: generate(**kw, prefix_allowed_tokens_fn=allowed)
        try:
            return super()._generate_and_score_completions(inputs)
        finally:
            del self.model.generate


class Clock(transformers.TrainerCallback):
    def on_train_begin(self, *_, **__):
        self.seconds, self.since = 0, time.monotonic()

    def on_step_end(self, arguments, state, control, model, **_):
        self.seconds += time.monotonic() - self.since
        model.save_pretrained(folder / str(state.global_step))
        print(json.dumps([self.seconds, self.teaching]), file=report, flush=True)
        sys.stdin.readline()
        self.since = time.monotonic()


clock, report, sys.stdout = Clock(), sys.stdout, sys.stderr
settings = ours.family.processor_settings(config.browsers.width, config.browsers.height)
processor = transformers.AutoProcessor.from_pretrained(
    ours.folder, image_seq_len=settings["image_seq_len"], padding_side="left"
)
processor.image_processor = type(processor.image_processor).from_dict(settings["image_processor"])
dtype = hardware.pick_dtype(config.model, torch.device("cpu"))
Constrained(
    model=transformers.AutoModelForImageTextToText.from_pretrained(ours.folder, dtype=dtype),
    processing_class=processor,
    reward_funcs=page_reward,
    train_dataset=Dataset.from_list(
        [row(n) for n in range(config.run.steps * rollout.groups_per_step)]
    ),
    peft_config=adapter_config(ours),
    callbacks=[clock],
    args=GRPOConfig(
        output_dir=str(folder),
        use_cpu=True,
        bf16=dtype == torch.bfloat16,
        seed=config.run.seed,
        max_steps=config.run.steps,
        num_generations=rollout.group_size,
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=rollout.groups_per_step * rollout.group_size // micro_batch,
        max_completion_length=rollout.max_tokens,
        temperature=rollout.temperature,
        generation_kwargs={"eos_token_id": ours.end_id},
        learning_rate=config.optimizer.learning_rate,
        lr_scheduler_type=config.optimizer.schedule,
        # TRL does not divide its advantages by a constant, so its gradient is that much larger.
        max_grad_norm=config.optimizer.max_grad_norm * config.algorithm.advantage_scale,
        weight_decay=config.optimizer.weight_decay,
        beta=0,
        gradient_checkpointing=False,
        pad_to_multiple_of=None,
        save_strategy="no",
        logging_steps=1,
        disable_tqdm=True,
        report_to=[],
    ),
).train()
