# SmolVLM-256M learns MiniWoB++ tasks on two CPU cores.
run: {dir: runs/miniwob, steps: 30}
model: {name: HuggingFaceTB/SmolVLM-256M-Instruct, image_side: 128}
tasks:
  train:
    - miniwob/click-button
    - miniwob/click-link
    - miniwob/click-button-sequence
    - miniwob/click-option
    - miniwob/click-collapsible
  max_steps: 3
agent: {mode: names, grammar: true, actions: [click]}
rollout: {group_size: 8, groups_per_step: 4, oversampling: 3, max_staleness: 1, max_tokens: 32}
eval: {episodes: 200, seed: 1}
# Batches this small are noisy: without the decay and the tight clip, success swings late in a run.
optimizer: {learning_rate: 4e-4, schedule: cosine, max_grad_norm: 0.1}
learner: {probe_tokens: 8, save_every: 3}
browsers: {pages: 8}
