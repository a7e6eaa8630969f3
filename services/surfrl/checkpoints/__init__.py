"""The store: immutable blobs addressed by content, and versions made of them."""
