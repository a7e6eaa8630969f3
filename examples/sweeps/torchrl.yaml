# Another framework, in an environment of its own: PPO from TorchRL.
dir: sweeps/torchrl
files: [ppo_torchrl.py]
requirements: [torchrl, gymnasium]
command: python ppo_torchrl.py
params: {RL_TIMESTEPS: 4000, LEARNING_RATE: 3e-3, SEED: 1}
limits: {cpu: 1, memory: 2Gi, timeout: 10m}
maximize: mean_reward
