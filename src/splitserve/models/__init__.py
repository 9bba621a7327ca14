"""One decoder, built from shared layers, and a file for each family that says how its checkpoints differ."""
