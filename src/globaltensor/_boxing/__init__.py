"""Moving a tensor from one layout to another."""
