# One script on three environments. Their rewards do not compare, so read each row by itself.
# MountainCar needs many more steps than these before it rises above -200.
dir: sweeps/environments
files: [dqn.py]
requirements: requirements.txt
command: python dqn.py
params: {RL_TIMESTEPS: 10000, SEED: 1}
grid: {GYM_ENV: [CartPole-v1, MountainCar-v0, Acrobot-v1]}
limits: {cpu: 1, memory: 2Gi, timeout: 10m}
maximize: mean_reward
