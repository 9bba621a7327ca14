"""Text to tokens and back: the tokenizer, chat templates, tool calls and grammars."""
