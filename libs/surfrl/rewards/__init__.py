"""Rewards: built-in pages, page checks, the rubric judge and functions of your own."""
