# One script on three environments. Their rewards do not compare, so read each row by itself.
# MountainCar and Acrobot stay at their worst scores, -200 and -500, in so few steps.
dir: sweeps/environments
files: [dqn.py]
requirements: requirements.txt
command: python dqn.py
params: {RL_TIMESTEPS: 10000, SEED: 1}
grid: {GYM_ENV: [CartPole-v1, MountainCar-v0, Acrobot-v1]}
limits: {cpu: 1, memory: 2Gi, timeout: 10m}
maximize: mean_reward
