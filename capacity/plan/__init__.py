"""Sizing a fleet from first principles: a model, a GPU, a load and latency targets."""
