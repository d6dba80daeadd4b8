"""The `lineal` program: one module a command."""
