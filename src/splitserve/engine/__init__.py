"""Models, the sampler and the runner that executes a step."""
