"""What the dialects that chat share. Each translates its body to the `ChatRequest` of `turn.py`."""
