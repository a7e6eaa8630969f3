# The miniwob recipe with a task that only the screenshot can answer. Rewards alone would take too
# long to teach it, so the model first clones what a search finds.
recipe: miniwob
run: {dir: runs/demo, steps: 15}
model: {connector_rank: 256}
tasks:
  train:
    - miniwob/click-button
    - miniwob/click-link
    - miniwob/click-button-sequence
    - miniwob/click-option
    - miniwob/click-collapsible
    - miniwob/count-sides
collect:
  episodes: 240
  # A model that has cloned count-sides alone is slow to learn the other tasks.
  tasks:
    miniwob/click-button: 1
    miniwob/click-link: 1
    miniwob/click-button-sequence: 1
    miniwob/click-option: 1
    miniwob/click-collapsible: 1
    miniwob/count-sides: 25
warm_start: {episodes: explore, epochs: 2, learning_rate: 3e-4, schedule: cosine}
eval: {episodes: 240, seed: 6}
