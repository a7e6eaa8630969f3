# SmolVLM-256M on the 125 MiniWoB++ tasks that BrowserGym uses, on two CPU cores. A search finds
# successes, the model clones them, and reinforcement learning goes on until the time is up.
run: {dir: runs/miniwob-all, steps: 60, max_minutes: 90}
model:
  name: HuggingFaceTB/SmolVLM-256M-Instruct
  image_side: 128
  lora_targets: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]
tasks:
  train: [
    miniwob/ascending-numbers, miniwob/bisect-angle, miniwob/book-flight,
    miniwob/book-flight-nodelay, miniwob/buy-ticket, miniwob/choose-date, miniwob/choose-date-easy,
    miniwob/choose-date-medium, miniwob/choose-date-nodelay, miniwob/choose-list,
    miniwob/circle-center, miniwob/click-button, miniwob/click-button-sequence,
    miniwob/click-checkboxes, miniwob/click-checkboxes-large, miniwob/click-checkboxes-soft,
    miniwob/click-checkboxes-transfer, miniwob/click-collapsible, miniwob/click-collapsible-2,
    miniwob/click-collapsible-2-nodelay, miniwob/click-collapsible-nodelay, miniwob/click-color,
    miniwob/click-dialog, miniwob/click-dialog-2, miniwob/click-link, miniwob/click-menu,
    miniwob/click-menu-2, miniwob/click-option, miniwob/click-pie, miniwob/click-pie-nodelay,
    miniwob/click-scroll-list, miniwob/click-shades, miniwob/click-shape, miniwob/click-tab,
    miniwob/click-tab-2, miniwob/click-tab-2-easy, miniwob/click-tab-2-hard,
    miniwob/click-tab-2-medium, miniwob/click-test, miniwob/click-test-2,
    miniwob/click-test-transfer, miniwob/click-widget, miniwob/copy-paste, miniwob/copy-paste-2,
    miniwob/count-shape, miniwob/count-sides, miniwob/daily-calendar, miniwob/drag-box,
    miniwob/drag-circle, miniwob/drag-cube, miniwob/drag-items, miniwob/drag-items-grid,
    miniwob/drag-shapes, miniwob/drag-shapes-2, miniwob/drag-single-shape,
    miniwob/drag-sort-numbers, miniwob/draw-circle, miniwob/draw-line, miniwob/email-inbox,
    miniwob/email-inbox-delete, miniwob/email-inbox-forward, miniwob/email-inbox-forward-nl,
    miniwob/email-inbox-forward-nl-turk, miniwob/email-inbox-important, miniwob/email-inbox-nl-turk,
    miniwob/email-inbox-noscroll, miniwob/email-inbox-reply, miniwob/email-inbox-star-reply,
    miniwob/enter-date, miniwob/enter-password, miniwob/enter-text, miniwob/enter-text-2,
    miniwob/enter-text-dynamic, miniwob/enter-time, miniwob/find-greatest, miniwob/find-midpoint,
    miniwob/find-word, miniwob/focus-text, miniwob/focus-text-2, miniwob/form-sequence,
    miniwob/form-sequence-2, miniwob/form-sequence-3, miniwob/generate-number,
    miniwob/grid-coordinate, miniwob/guess-number, miniwob/highlight-text, miniwob/highlight-text-2,
    miniwob/hot-cold, miniwob/identify-shape, miniwob/login-user, miniwob/login-user-popup,
    miniwob/multi-layouts, miniwob/multi-orderings, miniwob/navigate-tree,
    miniwob/number-checkboxes, miniwob/odd-or-even, miniwob/order-food, miniwob/phone-book,
    miniwob/read-table, miniwob/read-table-2, miniwob/resize-textarea, miniwob/right-angle,
    miniwob/scroll-text, miniwob/scroll-text-2, miniwob/search-engine, miniwob/sign-agreement,
    miniwob/simple-algebra, miniwob/simple-arithmetic, miniwob/social-media,
    miniwob/social-media-all, miniwob/social-media-some, miniwob/stock-market, miniwob/terminal,
    miniwob/text-editor, miniwob/text-transform, miniwob/tic-tac-toe, miniwob/unicode-test,
    miniwob/use-autocomplete, miniwob/use-autocomplete-nodelay, miniwob/use-colorwheel,
    miniwob/use-colorwheel-2, miniwob/use-slider, miniwob/use-slider-2, miniwob/use-spinner,
    miniwob/visual-addition
  ]
  max_steps: 10
  focus: true
  focus_share: 0.75
agent: {mode: changes, grammar: true, actions: [click, type, scroll], history: 9, text_chars: 60}
collect: {episodes: 5000, tries: 14}
warm_start: {episodes: explore, epochs: 1, batch_size: 8, learning_rate: 1e-3, schedule: cosine}
rollout: {group_size: 4, groups_per_step: 6, oversampling: 3, max_staleness: 1, max_tokens: 80}
eval: {episodes: 625, seed: 1, temperature: 0, before: false, every: 170, validation_episodes: 125}
algorithm: {name: gigpo}
optimizer: {learning_rate: 5e-5, schedule: cosine, warmup_steps: 3, max_grad_norm: 0.1}
learner: {probe_tokens: 8, save_every: 10}
browsers: {pages: 8}
