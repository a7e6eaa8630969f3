"""The client of the checkpoints service: blobs, versions and differences between them."""
