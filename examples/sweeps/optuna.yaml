# Optuna proposes settings. From step 3,000 on, a trial below the median is stopped.
dir: sweeps/optuna
files: [dqn.py]
requirements: requirements.txt
command: python dqn.py
params: {RL_TIMESTEPS: 7500, N_ENVS: 10, SEED: 1}
search:
  method: optuna
  samples: 4
  space:
    LEARNING_RATE: {low: 1e-5, high: 1e-2, log: true}
    BATCH_SIZE: [32, 64]
early_stopping: {after_step: 3000, min_trials: 2}
limits: {cpu: 1, memory: 2Gi, timeout: 10m}
maximize: mean_reward
