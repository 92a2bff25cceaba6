"""The tensor classes, and all that happens above autograd: calls, conversions and factories."""
