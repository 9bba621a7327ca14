"""From sequences to the sampling kernel's inputs, and from its outputs to tokens."""
