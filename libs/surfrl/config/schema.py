"""Every setting of a run."""

from typing import Self

from pydantic import Field, model_validator

from surfrl.config.agent import AgentConfig
from surfrl.config.browsers import BrowsersConfig
from surfrl.config.checkpoints import CheckpointsConfig
from surfrl.config.inference import InferenceConfig
from surfrl.config.judge import JudgeConfig
from surfrl.config.learner import LearnerConfig, OptimizerConfig
from surfrl.config.model import RANDOM_MODEL, ModelConfig
from surfrl.config.rpc import RpcConfig, ServicesConfig
from surfrl.config.section import IdentityCode, Section
from surfrl.config.sites import Code, Name, SiteConfig
from surfrl.config.tasks import TasksConfig
from surfrl.config.telemetry import TelemetryConfig
from surfrl.config.training import (
    SCRIPTED_POLICIES,
    AlgorithmConfig,
    CollectConfig,
    EvalConfig,
    RolloutConfig,
    RunConfig,
    WarmStartConfig,
)


class Config(Section):
    """Each service reads the sections that concern it."""

    run: RunConfig = RunConfig()
    model: ModelConfig = ModelConfig()
    tasks: TasksConfig = TasksConfig()
    agent: AgentConfig = AgentConfig()
    rollout: RolloutConfig = RolloutConfig()
    eval: EvalConfig = EvalConfig()
    judge: JudgeConfig = JudgeConfig()
    collect: CollectConfig = CollectConfig()
    warm_start: WarmStartConfig = WarmStartConfig()
    algorithm: AlgorithmConfig = AlgorithmConfig()
    optimizer: OptimizerConfig = OptimizerConfig()
    learner: LearnerConfig = LearnerConfig()
    inference: InferenceConfig = InferenceConfig()
    browsers: BrowsersConfig = BrowsersConfig()
    sites: dict[Name, SiteConfig] = Field(default={})
    """Applications of your own, each under the NAME by which a task opens `site://NAME/path`."""
    suites: IdentityCode[dict[Name, Code]] = Field(default={})
    """Suites of your own, each a `file.py:Class` under the name in `suite://SUITE/NAME`."""
    checkpoints: CheckpointsConfig = CheckpointsConfig()
    services: ServicesConfig = ServicesConfig()
    rpc: RpcConfig = RpcConfig()
    telemetry: TelemetryConfig = TelemetryConfig()

    def needed_services(self, evaluate: bool) -> list[str]:
        """The services that the coordinator calls in this run."""
        needed = {
            "checkpoints": True,
            "browsers": not self.browsers.omniboxes_url,
            "inference": not self.eval.endpoint
            and self.model.name != RANDOM_MODEL
            and self.collect.policy not in SCRIPTED_POLICIES,
            "learner": not evaluate,
        }
        return [name for name, wanted in needed.items() if wanted]

    @model_validator(mode="after")
    def _sections_agree(self) -> Self:
        if not self.run.steps and not self.warm_start.episodes:
            raise ValueError("run.steps must be at least 1, unless warm_start.episodes is set")
        if self.run.deterministic and (
            self.rollout.max_staleness or self.inference.engine != "embedded"
        ):
            raise ValueError(
                "run.deterministic needs rollout.max_staleness=0 and inference.engine=embedded"
            )
        if self.model.connector_rank and self.inference.engine != "embedded":
            raise ValueError("model.connector_rank needs inference.engine=embedded")
        if self.rollout.top_p < 1 and not self.rollout.top_k:
            raise ValueError("rollout.top_p below 1 needs rollout.top_k, such as 64")
        side = max(self.browsers.width, self.browsers.height)
        if (
            self.eval.endpoint
            and self.agent.coordinates == "pixels"
            and side > self.model.image_side
        ):
            raise ValueError(
                "eval.endpoint gets screenshots unscaled, so agent.coordinates=pixels needs "
                f"model.image_side={side}"
            )
        if self.learner.nodes > 1 and not self.learner.rendezvous:
            raise ValueError("learner.nodes above 1 needs learner.rendezvous=host:port")
        return self
