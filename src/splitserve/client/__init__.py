"""Commands that talk to a running server over HTTP. They load neither torch nor a model."""
