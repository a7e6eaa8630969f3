"""The loop: the run, its rollout and evaluation, and what is learned from them."""

from pathlib import Path
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from surfrl.config.inference import MAX_TOP_K
from surfrl.config.section import Free, Identity, IdentityCode, Section

SCRIPTED_POLICIES = ("demonstrations", "explore")  # they collect episodes without a model


class RunConfig(Section):
    """The run as a whole."""

    dir: Free[Path] = Path("runs/run")
    """The run folder. If it holds a run, that run resumes."""
    seed: Identity[int] = Field(default=0, ge=0, lt=2**63)
    """Seeds the task order, the pages, the sampling and the adapters."""
    steps: Free[int] = Field(default=100, ge=0, le=10**7)
    """How many learner steps to take, after those of a warm start. A larger number extends a
    finished run."""
    max_minutes: Free[float | None] = Field(default=None, gt=0)
    """Training ends when the run has taken this long, over all resumes. The last evaluation
    follows."""
    accept: Free[tuple[str, ...]] = ()
    """Settings, such as `[tasks.reward]`, whose value or contents may differ from the stored
    run's. The run records each change."""
    deterministic: Free[bool] = False
    """Gives bit-identical weights on the same CPU, at some cost in speed. It needs the embedded
    engine and `rollout.max_staleness=0`."""


class RolloutConfig(Section):
    """How episodes are run and gathered into batches."""

    group_size: Identity[int] = Field(default=8, ge=1, le=1024)
    """Episodes of one task and page seed, which are compared with each other."""
    groups_per_step: Free[int] = Field(default=4, ge=1, le=65536)
    """The groups with something to teach that a learner step waits for."""
    oversampling: Free[int] = Field(default=8, ge=1)
    """A step goes ahead with what it has after this many times `groups_per_step` groups."""
    max_staleness: Free[int] = Field(default=2, ge=0, le=64)
    """How many versions old a trained token may be. 0 is synchronous training."""
    temperature: Identity[float] = Field(default=1.0, ge=0.01, le=10)
    """The sampling temperature in training."""
    top_k: Identity[int] = Field(default=0, ge=0, le=MAX_TOP_K)
    """Samples only from this many likeliest tokens; 0 for all. The learner does the same."""
    top_p: Identity[float] = Field(default=1.0, gt=0, le=1)
    """Samples only from the likeliest of those that together have this share of their
    probability. Below 1 it needs `top_k`."""
    max_tokens: Identity[int] = Field(default=512, ge=1, le=32768)
    """The longest reply."""
    concurrency: Free[int] = Field(default=1024, ge=1, le=100_000)
    """The most episodes in flight. The browsers' capacity also limits them."""
    retries: Free[int] = Field(default=3, ge=0)
    """How often an unscored episode is run again."""
    stall_steps: Free[int] = Field(default=10, ge=1)
    """The run stops after this many steps in a row with nothing to learn from, unless the reason
    is that every episode succeeds."""


class EvalConfig(Section):
    """Evaluation, before and after training and by `surfrl eval`."""

    episodes: Identity[int | None] = Field(default=None, ge=0, le=10**7)
    """How many episodes, spread evenly over the tasks; 0 for no evaluation. By default, each task
    of a file once, and each built-in task 50 times."""
    before: Free[bool] = True
    """Whether a run also evaluates the model that it starts from."""
    temperature: Identity[float | None] = Field(default=None, ge=0, le=10)
    """The sampling temperature; 0 is greedy. By default, that of training."""
    seed: Identity[int] = Field(default=0, ge=0, lt=2**63)
    """Chooses the held-out pages. No training run ever sees them, whatever its seed."""
    run: Identity[Path | None] = None
    """The run whose weights are scored. `surfrl eval RUN_DIR` sets it."""
    version: Identity[int | None] = Field(default=None, ge=0)
    """The version that `surfrl eval RUN_DIR` scores. By default, the newest."""
    endpoint: Identity[str | None] = None
    """An OpenAI-compatible endpoint that serves `model.name`, for `surfrl eval`. Its key comes
    from `OPENAI_API_KEY`."""
    every: Free[int] = Field(default=0, ge=0)
    """Learner steps between validations, which go into `evals.jsonl`; 0 for none."""
    validation_tasks: Identity[str | tuple[str, ...] | None] = None
    """Tasks for validation. By default, the evaluation tasks that vary with their seed, on other
    seeds; without any, the training tasks."""
    validation_episodes: Identity[int] = Field(default=64, ge=1, le=10**6)
    """How many episodes each validation has."""


class WarmStartConfig(Section):
    """Cloning successful episodes before reinforcement learning begins."""

    episodes: Identity[str | tuple[str, ...]] = ()
    """Folders from `surfrl collect`, or Parquet files as `surfrl episodes` writes them.
    `demonstrations` or `explore` in the list collects those episodes first."""
    epochs: Identity[int] = Field(default=3, ge=1, le=1000)
    """Passes over their successes."""
    batch_size: Identity[int] = Field(default=8, ge=1, le=65536)
    """Episodes in each of these learner steps."""
    learning_rate: Free[float] = Field(default=5e-4, gt=0, le=1)
    """The peak learning rate of these steps."""
    schedule: Free[Literal["constant", "cosine"]] = "constant"
    """How it changes over them."""

    @property
    def sources(self) -> tuple[str, ...]:
        return tuple(
            filter(None, [self.episodes] if isinstance(self.episodes, str) else self.episodes)
        )


class CollectConfig(Section):
    """Episodes of the training tasks to start from, by `surfrl collect` or in a warm start."""

    policy: Identity[Literal["model", "demonstrations", "explore"] | None] = None
    """Who plays them. `surfrl collect` sets it."""
    tasks: Identity[dict[str, Annotated[int, Field(ge=0, le=1000)]]] = Field(default_factory=dict)
    """The ids of training tasks, each with its share of the episodes, as in `{easy: 1, hard: 5}`.
    The others get none. Without any share above 0, all tasks have 1."""
    episodes: Free[int | None] = Field(default=None, ge=1, le=10**7)
    """How many, with the tasks in turn. By default one for each task, or 20 if tasks vary with
    their seed. Each demonstration is replayed once."""
    tries: Free[int] = Field(default=24, ge=1, le=10_000)
    """The most random walks that exploration takes on one page."""
    max_cost: Free[float | None] = Field(default=None, gt=0)
    """Collecting from `eval.endpoint` ends before it costs more than this, over all resumes."""
    input_price: Free[float] = Field(default=0, ge=0, le=1e6)
    """The endpoint's price of a million prompt tokens."""
    output_price: Free[float] = Field(default=0, ge=0, le=1e6)
    """Its price of a million generated tokens."""

    @model_validator(mode="after")
    def _a_cap_needs_prices(self) -> Self:
        if self.max_cost and not (self.input_price or self.output_price):
            raise ValueError("collect.max_cost needs collect.input_price and collect.output_price")
        return self


class AlgorithmConfig(Section):
    """What is learned from a group. docs/algorithms.md has the formulas."""

    name: IdentityCode[str] = "grpo"
    """`grpo`, `gigpo`, `filtered_bc`, or a class of your own as `module:Class` or
    `file.py:Class`."""
    loss: IdentityCode[str | None] = Field(default=None, pattern=r"^.+:\w+$")
    """A loss of your own, as `module:function` or `file.py:function`."""
    advantage_scale: Free[float] = Field(default=10, gt=0)
    """Advantages are divided by this constant."""
    clip: Free[float] = Field(default=0.2, gt=0, lt=1)
    """How far the ratio to the proximal policy may move from 1."""
    dual_clip: Free[float] = Field(default=3, gt=1)
    """The bound on that ratio where the advantage is negative."""
    max_importance: Free[float] = Field(default=5, gt=1)
    """Tokens whose importance weight exceeds this are left out."""
    kl: Free[float] = Field(default=0, ge=0, le=100)
    """The weight of the KL divergence from the policy that the run started with."""
    entropy: Free[float] = Field(default=0, ge=0, le=100)
    """The weight of a bonus for the policy's entropy."""
    epochs: Free[int] = Field(default=1, ge=1)
    """Passes over each batch."""
    minibatches: Free[int] = Field(default=1, ge=1)
    """Updates in each pass."""
    discount: Free[float] = Field(default=0.95, gt=0, le=1)
    """GiGPO multiplies a step's return by this for each step that follows it."""
    step_weight: Free[float] = Field(default=1, ge=0, le=100)
    """The weight of GiGPO's advantage for a step, beside that for its episode."""
    replay_steps: Free[int] = Field(default=4, ge=1)
    """Behaviour cloning draws from this many last steps, weighted by the square of position."""
    max_logprob_gap: Free[float] = Field(default=0.1, gt=0)
    """The run stops if sampler and learner disagree by more than this on fresh tokens. In
    bfloat16, a mean over n tokens may exceed it by 1/sqrt(n)."""
