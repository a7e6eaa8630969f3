"""Serving and calling gRPC: health, reflection, authentication, deadlines and retries."""
