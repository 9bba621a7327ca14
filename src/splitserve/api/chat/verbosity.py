"""How much the model is asked to say."""

from typing import Any, Literal, Self

from splitserve.text.chat_template import ChatTemplate, Conversation, Message
from splitserve.text.errors import RequestError

Verbosity = Literal["low", "medium", "high"]

_SENTENCES = {"low": "Keep your answers short.", "high": "Give full and detailed answers."}
_HELLO = Message(role="user", content="Hello")


class WithVerbosity(Conversation):
    verbosity: Verbosity = "medium"

    def told_to(self, template: ChatTemplate) -> Self:
        """With the verbosity in the template's own variable or, if it has none, in the system turn."""
        if self.verbosity == "medium":
            return self
        if _probe(template, [_HELLO], verbosity="low") != _probe(template, [_HELLO], verbosity="high"):
            variables = {"verbosity": self.verbosity} | self.chat_template_kwargs
            return self.model_copy(update={"chat_template_kwargs": variables})
        sentence, (first, *rest) = _SENTENCES[self.verbosity], self.messages
        system = Message(role="system", content=sentence)
        if first.role in ("system", "developer"):
            opening = [first.model_copy(update={"content": f"{first.content}\n\n{sentence}"})]
        elif sentence in _probe(template, [system, _HELLO]):
            opening = [system, first]
        else:
            opening = [first.model_copy(update={"content": f"{sentence}\n\n{first.content}"})]
        return self.model_copy(update={"messages": [*opening, *rest]})


def _probe(template: ChatTemplate, messages: list[Message], **variables: Any) -> str:
    try:
        return template.render(Conversation(messages=messages, tools=[], chat_template_kwargs=variables)).text
    except RequestError:
        return ""
