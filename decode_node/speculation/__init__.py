"""Speculative decoding: guess some tokens, and check them all in one step."""
