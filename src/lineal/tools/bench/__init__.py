"""Benchmarks of lineal beside the installed peers. Every result is checked before it is timed."""
