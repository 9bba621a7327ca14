"""The API in front of a scripted coordinator, with a user's ways to ask it."""

import http.client
import warnings
from typing import NamedTuple

import openai
import pytest

from .scripted_coordinator import WAIT_S, ApiServer


class Answer(NamedTuple):
    text: str
    finish_reason: str
    completion_tokens: int


class Api(ApiServer):
    """With the `openai` client and a raw one."""

    def __enter__(self):
        self.client = openai.OpenAI(base_url=self.url + "/v1", api_key="none", max_retries=0, timeout=WAIT_S)
        return super().__enter__()

    def __exit__(self, *exception):
        self.client.close()
        self.stop()

    def ids(self, text):
        return self.model.tokenizer.encode(text, add_special_tokens=False)

    def byte_ids(self, text):
        """One token for each byte."""
        by_piece = {self.model.tokenizer.piece(i): i for i in range(300)}
        return [by_piece[bytes([byte])] for byte in text.encode()]

    def create(self, route, *, stream=False, **fields):
        if route == "chat":
            messages = [{"role": "user", "content": "Hi"}]
            return self.client.chat.completions.create(
                model="m", messages=messages, stream=stream, extra_body=fields
            )
        # The SDK marks this route as deprecated.
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            return self.client.completions.create(model="m", prompt="Hi", stream=stream, extra_body=fields)

    @staticmethod
    def text_of(chunk):
        choice = chunk.choices[0]
        return choice.text if chunk.object == "text_completion" else choice.delta.content

    def answer(self, route, stream, **fields):
        if not stream:
            reply = self.create(route, **fields)
            choice = reply.choices[0]
            text = choice.message.content if route == "chat" else choice.text
            return Answer(text, choice.finish_reason, reply.usage.completion_tokens)
        *chunks, last = self.create(route, stream=True, stream_options={"include_usage": True}, **fields)
        assert len(chunks) == last.usage.completion_tokens
        assert not any(chunk.choices[0].finish_reason for chunk in chunks[:-1])
        return Answer("".join(map(self.text_of, chunks)), chunks[-1].choices[0].finish_reason, len(chunks))

    def refusal(self, route, status=400, **fields):
        with pytest.raises(openai.APIStatusError) as caught:
            self.create(route, **fields)
        assert caught.value.status_code == status
        assert set(caught.value.body) == {"message", "type", "param", "code"}
        return caught.value.body

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=WAIT_S)

    def raw(self, method, path, body=None):
        answer = self.request(method, path, body)
        return answer.status, answer.body

    def post(self, path, body=None, **headers):
        answer = self.request("POST", path, body, headers)
        return answer.status, answer.json()
