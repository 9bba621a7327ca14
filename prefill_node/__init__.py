"""The policy of a node that computes prompts."""
