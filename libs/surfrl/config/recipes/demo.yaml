# `make demo`: the tasks of `miniwob`, and one whose answer is only in its pixels. A search finds
# that one's answers and the model clones them. The other five are learned by reward alone.
recipe: miniwob
run: {steps: 24}
tasks:
  train:
    - miniwob/click-button
    - miniwob/click-link
    - miniwob/click-button-sequence
    - miniwob/click-option
    - miniwob/click-collapsible
    - miniwob/count-sides
collect: {tasks: [miniwob/count-sides], episodes: 240}
warm_start: {episodes: explore, epochs: 2, learning_rate: 4e-4, schedule: cosine, aim_episodes: 32}
eval: {episodes: 180}
learner: {save_every: 6}
