"""What a node costs and how fast it is: measured, or estimated from a data sheet."""
