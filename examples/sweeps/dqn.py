"""DQN from Stable-Baselines3, set by environment variables."""

import json
import os
from pathlib import Path

from stable_baselines3 import DQN
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy

ENV = os.getenv("GYM_ENV", "CartPole-v1")
SEED = int(os.getenv("SEED", "0"))
TIMESTEPS = int(os.getenv("RL_TIMESTEPS", "10000"))
ENVS = int(os.getenv("N_ENVS", "1"))
REPORTS = 5

env = make_vec_env(ENV, ENVS, SEED)
test_env = make_vec_env(ENV, 10, SEED + 1000)
settings = {
    "learning_rate": float(os.getenv("LEARNING_RATE", "0.002")),
    "batch_size": int(os.getenv("BATCH_SIZE", "64")),
    "gamma": float(os.getenv("GAMMA", "0.99")),
    "train_freq": max(250 // ENVS, 1),
    "gradient_steps": 64,
    "target_update_interval": 250,
    "exploration_fraction": 0.2,
    "buffer_size": 100_000,
    "tensorboard_log": os.getenv("RL_TENSORBOARD_LOG"),
    "seed": SEED,
    "device": "cpu",
}
if checkpoint := os.getenv("RESUME_FROM"):
    model = DQN.load(f"{checkpoint}/model.zip", env, **settings)
    model.load_replay_buffer(f"{checkpoint}/replay.pkl")
else:
    model = DQN("MlpPolicy", env, learning_starts=500, **settings)
start = model.num_timesteps


def report(*_: object) -> bool:
    """Evaluates and saves now and then, so that a trial that ends early leaves a checkpoint."""
    done = model.num_timesteps - start
    if done % (TIMESTEPS // REPORTS) < ENVS and done < TIMESTEPS:
        evaluate_and_save()
    return True


def evaluate_and_save() -> tuple[float, float]:
    mean, std = evaluate_policy(model, test_env, n_eval_episodes=10)
    line = json.dumps({"step": model.num_timesteps, "mean_reward": float(mean)})
    print(line)
    with Path("progress.jsonl").open("a") as progress:
        print(line, file=progress)
    model.save("checkpoint/model.zip")
    model.save_replay_buffer("checkpoint/replay.pkl")
    return float(mean), float(std)


Path("checkpoint").mkdir(exist_ok=True)
model.learn(TIMESTEPS, callback=report, reset_num_timesteps=False)
mean, std = evaluate_and_save()
summary = {
    "timesteps": model.num_timesteps,
    "mean_reward": mean,
    "std_reward": std,
    "checkpoint_path": "checkpoint",
}
Path("training_summary.json").write_text(json.dumps(summary))
