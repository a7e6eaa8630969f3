# A tiny random model learns a page whose answer is only in its pixels. It downloads nothing.
run: {dir: runs/smoke, steps: 36}
model: {name: tiny-smolvlm, dtype: float32, image_side: 128}
tasks: {train: [pixels/colour], max_steps: 1}
agent: {mode: names, grammar: true, actions: [click]}
rollout: {group_size: 4, groups_per_step: 4, oversampling: 2, max_staleness: 1, max_tokens: 16}
eval: {episodes: 48}
optimizer: {learning_rate: 3e-3, schedule: cosine}
learner: {threads: 1, probe_tokens: 16}
inference: {threads: 1}
browsers: {pages: 4}
