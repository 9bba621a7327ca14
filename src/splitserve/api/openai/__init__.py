"""OpenAI's chat and completions routes, and vLLM's tokenizer routes."""
