"""The `lineal` command and what it runs."""
