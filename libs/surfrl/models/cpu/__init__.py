"""Faster passes for small models with frozen weights, on x86 CPUs."""
