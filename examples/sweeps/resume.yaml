# Goes on from the checkpoint of the best trial of cartpole.yaml. Run that first.
dir: sweeps/resume
start_from: sweeps/cartpole
files: [dqn.py]
requirements: requirements.txt
command: python dqn.py
params: {RL_TIMESTEPS: 2500, LEARNING_RATE: 5e-4, SEED: 1}
limits: {cpu: 1, memory: 2Gi, timeout: 10m}
maximize: mean_reward
