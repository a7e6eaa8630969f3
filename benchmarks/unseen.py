"""`miniwob-all` on BrowserGym's 62 training tasks, scored on its 63 others before and after.

Arguments are further settings. The run is kept in runs/unseen, and resumes from there.
"""

import sys

from surfrl import api
from surfrl.config.loading import load_config

RECIPE = "miniwob-all"
# The split is BrowserGym's, from the metadata of browsergym-experiments 0.14.3 (Apache 2.0).
TRAINING = """
book-flight book-flight-nodelay buy-ticket choose-date choose-date-easy choose-date-medium
choose-date-nodelay circle-center click-checkboxes click-checkboxes-large click-checkboxes-soft
click-checkboxes-transfer click-collapsible click-collapsible-2 click-collapsible-2-nodelay
click-collapsible-nodelay click-dialog click-dialog-2 click-option click-shades click-test-2
click-test-transfer count-shape daily-calendar drag-box drag-items drag-shapes drag-shapes-2
drag-single-shape drag-sort-numbers draw-circle draw-line enter-date enter-password enter-text
enter-text-2 enter-text-dynamic enter-time find-midpoint focus-text focus-text-2 form-sequence
identify-shape login-user login-user-popup multi-layouts multi-orderings navigate-tree odd-or-even
read-table read-table-2 search-engine text-editor text-transform unicode-test use-autocomplete
use-autocomplete-nodelay use-colorwheel use-colorwheel-2 use-slider use-slider-2 visual-addition
"""
SETTINGS = [
    *("run.dir=runs/unseen", "collect.episodes=1240", "run.steps=3", "optimizer.warmup_steps=1"),
    *("eval.episodes=189", "eval.before=true", "eval.every=0"),
]


def main():
    seen = [f"miniwob/{name}" for name in TRAINING.split()]
    unseen = [task for task in load_config(RECIPE, []).tasks.train if task not in seen]
    tasks = [f"tasks.train=[{','.join(seen)}]", f"tasks.eval=[{','.join(unseen)}]"]
    results = api.train(RECIPE, *tasks, *SETTINGS, *sys.argv[1:]).eval
    print(f"trained on {len(seen)} tasks, and scored on {len(unseen)} others")
    for name, result in (("before", results.before), ("after", results.after)):
        low, high = result.interval
        print(f"{name}: {result.success_rate:.1%} ({low:.0%} to {high:.0%})")


if __name__ == "__main__":
    main()
