"""What one rank keeps of a global tensor, and the torch tensor that stands for it."""
