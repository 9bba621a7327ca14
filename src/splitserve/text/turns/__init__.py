"""An assistant's turn: its reasoning, its content and its tool calls, in each family's format."""
