"""Calls that change or describe a whole model."""
