# The miniwob recipe with a task that only the screenshot can answer. Rewards alone would take too
# long to teach it, so the model first clones what a search finds on that task.
recipe: miniwob
run: {dir: runs/demo}
model: {connector_rank: 64}
tasks:
  train:
    - miniwob/click-button
    - miniwob/click-link
    - miniwob/click-button-sequence
    - miniwob/click-option
    - miniwob/click-collapsible
    - miniwob/count-sides
collect: {tasks: [miniwob/count-sides], episodes: 200}
warm_start: {episodes: explore, epochs: 2, learning_rate: 3e-4, schedule: cosine}
eval: {episodes: 240}
