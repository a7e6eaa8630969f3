# Ten environments stepped as one batch.
dir: sweeps/vectorised
files: [dqn.py]
requirements: requirements.txt
command: python dqn.py
params: {RL_TIMESTEPS: 10000, N_ENVS: 10, SEED: 1}
limits: {cpu: 1, memory: 2Gi, timeout: 10m}
maximize: mean_reward
