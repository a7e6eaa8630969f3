# SmolVLM-256M learns four kinds of task from five demonstrations of each, and then by reward.
sites:
  admin:
    command: python $STATE/manage.py runserver --noreload $PORT
    state: examples/django/state
    ready: /admin/login/
    login: examples/django/hooks.py:sign_in
    check: examples/django/hooks.py:score
tasks: {train: examples/django/lessons/templates.jsonl, max_steps: 7}
browsers: {pages: 4, width: 1024, height: 1024}
run: {steps: 8}
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  image_side: 128
  lora_targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
agent: {mode: changes, grammar: true, actions: [click, type, scroll, answer], history: 9, text_chars: 30}
warm_start: {episodes: runs/demonstrated, epochs: 3, batch_size: 2, learning_rate: 5e-4, schedule: cosine}
rollout: {group_size: 4, groups_per_step: 2, oversampling: 2, max_staleness: 1, max_tokens: 40}
eval: {episodes: 40, seed: 1}
optimizer: {learning_rate: 1e-4, schedule: cosine, max_grad_norm: 0.1}
learner: {micro_batch_tokens: 512, probe_tokens: 8, save_every: 4}
