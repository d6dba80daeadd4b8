"""What `lineal check` runs: a call of each kernel, compared with the reference."""
