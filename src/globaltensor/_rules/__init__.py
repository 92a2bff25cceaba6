"""The layouts under which an operator can run on pieces, and the choice among them."""
