"""The process that logs to Weights & Biases."""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path

from surfrl.errors import InputError
from surfrl.telemetry.feed import Opening, Step, run_sink


def log_steps(opening: Opening, steps: Iterator[Step]) -> None:
    try:
        import wandb
    except ModuleNotFoundError:
        raise InputError("wandb is not installed. Run: pip install 'surfrl[wandb]'") from None

    config, folder = opening.config, opening.config.run.dir.absolute()
    settings = wandb.Settings(
        silent=True,
        console="off",
        symlink=False,  # its links lead out of the run folder
        disable_git=True,
        disable_code=True,
        # These would describe the coordinator's machine, not the learner's, and the system
        # monitor asks cloud metadata addresses.
        x_disable_stats=True,
        x_disable_meta=True,
        x_disable_machine_info=True,
        x_save_requirements=False,
    )
    earlier = list(folder.glob(f"wandb/offline-run-*-{opening.run}"))
    with wandb.init(
        project=config.telemetry.wandb_project,
        id=opening.run,
        name=folder.name,
        dir=folder,
        config=config.model_dump(mode="json"),
        resume="allow",
        settings=settings,
    ) as run:
        # Online, the server says where it is. An offline run cannot resume, so it is replaced.
        known = 0 if run.offline else run.step
        for old in earlier:
            if run.offline and not Path(run.dir).is_relative_to(old):
                shutil.rmtree(old)
        for step in steps:
            if step.number >= known:
                run.log(step.values, step=step.number, commit=True)


if __name__ == "__main__":
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    with contextlib.suppress(ModuleNotFoundError):
        __import__("wandb")  # takes seconds, which pass while the first step is gathered
    run_sink("wandb", log_steps)
