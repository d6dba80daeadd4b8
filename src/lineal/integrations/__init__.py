"""Other libraries. Each module imports its library, so `import lineal` imports none of them."""
