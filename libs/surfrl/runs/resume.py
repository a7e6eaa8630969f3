"""Whether new settings may go on with a stored run."""

import functools

from surfrl.config.documents import keys_of
from surfrl.config.loading import parse_config
from surfrl.config.schema import Config
from surfrl.errors import InputError
from surfrl.runs.journal import Journal

# Stored episodes or weights would mean something else if one of these changed, or the evaluations
# before and after could no longer be compared.
_FIXED = (
    *("model.", "agent.", "run.seed", "algorithm.name", "checkpoints.url"),
    *("rollout.group_size", "rollout.temperature", "rollout.max_tokens"),
    *("tasks.reward", "tasks.max_steps", "tasks.eval_steps", "eval."),
)
_FREE = ("tasks.reward_seconds",)


def check_resume(journal: Journal, config: Config, fingerprint: str, evaluate: bool) -> None:
    stored_text = journal.fact("config")
    if stored_text is None:
        return
    stored, folder = parse_config(stored_text), config.run.dir
    advice = "or choose another run.dir to start afresh."
    if journal.fact("evaluate") != str(evaluate):
        kind = "a training run" if evaluate else "an evaluation"
        raise InputError(f"{folder} holds {kind}. Choose another run.dir.")
    for key in keys_of(Config):
        old, new = (functools.reduce(getattr, key.split("."), each) for each in (stored, config))
        if key.startswith(_FIXED) and key not in _FREE and old != new:
            raise InputError(
                f"The run in {folder} has {key}={old}, and cannot go on with {new}. "
                f"Set it back, {advice}"
            )
    if journal.fact("tasks") != fingerprint:
        raise InputError(
            f"tasks.train or tasks.eval no longer give the tasks of the run in {folder}. "
            f"Restore them, {advice}"
        )
    taken = journal.query("SELECT count(*) FROM steps")[0][0]
    if not evaluate and config.run.steps < taken:
        raise InputError(
            f"The run in {folder} has reached step {taken}, beyond run.steps={config.run.steps}. "
            f"Raise it, {advice}"
        )
