# Three seeds of one setting: a mean, a deviation and an interval.
dir: sweeps/seeds
files: [dqn.py]
requirements: requirements.txt
command: python dqn.py
params: {RL_TIMESTEPS: 7500}
grid: {SEED: [1, 2, 3]}
limits: {cpu: 1, memory: 2Gi, timeout: 10m}
maximize: mean_reward
