"""How the objects of a library are named and laid out in a model's files."""
