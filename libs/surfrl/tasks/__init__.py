"""Tasks: their files, the built-in pages, and the order they are drawn in."""
