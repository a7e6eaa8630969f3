# SmolVLM-256M learns MiniWoB++ tasks on two CPU cores.
run: {dir: runs/miniwob, steps: 18}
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
eval: {episodes: 200}
optimizer: {learning_rate: 5e-4}
learner: {micro_batch_tokens: 384, probe_tokens: 8, save_every: 3}
browsers: {pages: 8}
