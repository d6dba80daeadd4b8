"""Layers: autograd, the modules, their frozen form and the weight cache."""
