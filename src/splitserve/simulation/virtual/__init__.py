"""The real coordinator and nodes on a virtual clock, where steps and transfers only take time."""
