"""Finding, verifying and installing what `lineal.fuse` fuses."""
