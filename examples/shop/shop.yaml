# The whole loop on the example shop, with a tiny random model. From the repository's root:
#   python examples/shop/server.py &
#   surfrl train examples/shop/shop.yaml
# These tasks are scored by page checks. README.md beside this file shows the other ways.
run: {steps: 4}
model: {name: tiny-qwen3-vl, dtype: float32, image_side: 128}
tasks: {train: examples/shop/checks.csv, eval: examples/shop/checks.csv, max_steps: 2}
agent: {mode: marks, grammar: true, actions: [click, type, answer], text_chars: 8, history: 1}
rollout: {group_size: 4, groups_per_step: 1, max_staleness: 1, max_tokens: 192}
optimizer: {learning_rate: 1e-3}
learner: {threads: 1, probe_tokens: 16}
inference: {threads: 1}
browsers: {pages: 4}
