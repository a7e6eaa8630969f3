"""The check that a standing service holds the model that a run asks for."""

from surfrl.config.model import ModelConfig
from surfrl.errors import InputError


def require_same_model(service: str, own: ModelConfig, asked: ModelConfig) -> None:
    for key in ModelConfig.model_fields:
        if getattr(own, key) != getattr(asked, key):
            raise InputError(
                f"The {service} service was started with model.{key}={getattr(own, key)}, but the "
                f"run has {getattr(asked, key)}. Start it with the run's settings (--config)."
            )
