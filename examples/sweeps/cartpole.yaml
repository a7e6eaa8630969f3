# Learning rates for DQN on CartPole, where a random policy scores about 22.
dir: sweeps/cartpole
files: [dqn.py]
requirements: requirements.txt
command: python dqn.py
params: {GYM_ENV: CartPole-v1, RL_TIMESTEPS: 10000, BATCH_SIZE: 64, GAMMA: 0.99, SEED: 1}
grid: {LEARNING_RATE: [2e-3, 1e-5]}
limits: {cpu: 1, memory: 2Gi, timeout: 10m}
maximize: mean_reward
tensorboard: true
