"""Token ids to text, one token at a time and at a constant cost for each."""

from codecs import utf_8_decode

from splitserve.text.tokenizer import Tokenizer


class Detokenizer:
    """Works on bytes, so it holds back an unfinished character and nothing else, not even a real U+FFFD."""

    __slots__ = ("_piece", "_skipped", "_unfinished")

    def __init__(self, tokenizer: Tokenizer, *, skip_special_tokens: bool) -> None:
        self._piece = tokenizer.piece
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        self._unfinished = b""

    def push(self, token_id: int) -> str:
        """The characters that this token completes."""
        if token_id in self._skipped:
            return ""
        data = self._unfinished + self._piece(token_id)
        text, used = utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text

    def flush(self) -> str:
        """At the end of the text: U+FFFD if a character was cut short."""
        data, self._unfinished = self._unfinished, b""
        return data.decode(errors="replace")
