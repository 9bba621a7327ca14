"""The KV cache as the scheduler sees it: blocks, their hashes, and the prefixes that can be reused."""
