"""A reward with partial credit, for carts.jsonl: tasks.reward=examples/shop/reward.py:cart"""

import re

from surfrl.api import Attempt


def cart(attempt: Attempt) -> float:
    """The share of the cart's lines that are right. A line too many counts as one wrong."""
    if not attempt.url.endswith("/cart"):
        return 0.0
    wanted = set(attempt.task.extra["cart"].items())
    found = {(name, int(count)) for count, name in re.findall(r"(?m)^(\d+) x (.+)$", attempt.text)}
    return len(wanted & found) / len(wanted | found)
