"""The policy of a node that reads prompts."""
