"""`splitserve run-batch`: a file of requests in, a file of results out, in the JSONL of OpenAI."""
