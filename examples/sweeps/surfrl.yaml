# A sweep of `surfrl train`. Parameters are its overrides; all five services and Chromium run
# inside each sandbox. Two learner steps show the mechanics: raise run.steps to see learning.
dir: sweeps/surfrl
recipe: smoke
params: {run.steps: 2, eval.episodes: 8}
grid: {rollout.temperature: [0.7, 1.0]}
limits: {cpu: 2, memory: 4Gi, timeout: 15m}
maximize: eval.after.success_rate
