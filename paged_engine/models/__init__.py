"""One file for each family of models, built from the shared layers."""
