"""``torch.distributed`` on simulated ranks: a process group whose calls meet on the baton."""
