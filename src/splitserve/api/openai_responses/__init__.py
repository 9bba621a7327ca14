"""OpenAI's Responses API, without stored state, translated to and from a chat."""
