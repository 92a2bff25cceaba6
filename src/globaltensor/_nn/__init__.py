"""Modules, containers and checkpoints of global tensors."""
