"""What a request asks of its output, compiled to a grammar and tried before it is admitted."""
