"""PPO from TorchRL on CartPole, set by environment variables."""

import json
import os
from pathlib import Path

import torch
from tensordict.nn import TensorDictModule
from torchrl.envs import ExplorationType, GymEnv, set_exploration_type
from torchrl.modules import MLP, ProbabilisticActor, ValueOperator
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value import GAE

SEED = int(os.getenv("SEED", "0"))
BATCH = 1000
BATCHES = int(os.getenv("RL_TIMESTEPS", "4000")) // BATCH

torch.manual_seed(SEED)
env = GymEnv("CartPole-v1", categorical_action_encoding=True)
env.set_seed(SEED)
actor = ProbabilisticActor(
    TensorDictModule(MLP(4, 2, num_cells=[64, 64]), ["observation"], ["logits"]),
    in_keys=["logits"],
    distribution_class=torch.distributions.Categorical,
    return_log_prob=True,
)
critic = ValueOperator(MLP(4, 1, num_cells=[64, 64]), in_keys=["observation"])
advantage = GAE(gamma=0.98, lmbda=0.95, value_network=critic, average_gae=True)
objective = ClipPPOLoss(actor, critic)
optimizer = torch.optim.Adam(objective.parameters(), float(os.getenv("LEARNING_RATE", "0.003")))

for batch in range(1, BATCHES + 1):
    with torch.no_grad(), set_exploration_type(ExplorationType.RANDOM):
        steps = advantage(env.rollout(BATCH, actor, break_when_any_done=False))
    for _ in range(8):
        for rows in torch.randperm(BATCH).split(250):
            losses = objective(steps[rows])
            optimizer.zero_grad()
            (losses["loss_objective"] + losses["loss_critic"] + losses["loss_entropy"]).backward()
            optimizer.step()
    print(f"step {batch * BATCH}: {int(steps['next', 'done'].sum())} episodes ended")

with torch.no_grad(), set_exploration_type(ExplorationType.MODE):
    returns = torch.stack([env.rollout(500, actor)["next", "reward"].sum() for _ in range(5)])
torch.save(actor.state_dict(), "actor.pt")
summary = {
    "timesteps": BATCHES * BATCH,
    "mean_reward": returns.mean().item(),
    "std_reward": returns.std().item(),
    "checkpoint_path": "actor.pt",
}
Path("training_summary.json").write_text(json.dumps(summary))
