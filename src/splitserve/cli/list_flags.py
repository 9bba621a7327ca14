"""Several values after one flag, as vLLM takes them, and telling the last of them from MODEL."""

import os
import re
from collections.abc import Collection

from splitserve.errors import SetupError

LIST_FLAGS = {
    "--api-key": "key",
    "--admin-key": "key",
    "--served-model-name": "name",
    "--allowed-hosts": "host",
}
"""With what each lists."""

_OWNERLESS_ID = re.compile(r"gpt2(-medium|-large|-xl)?|distilgpt2")
"""Of the families that are served, only GPT-2 is old enough to have ids with no owner on the hub."""


class ListFlags:
    def __init__(self, args: list[str], repeatable: Collection[str]) -> None:
        """`repeatable` are the flags that this command takes more than once."""
        self._args = args
        self._further: dict[int, str] = {}
        """The flag of each value but its first, by the value's place."""
        flag, first = None, 0
        for place, word in enumerate(args):
            if flag and place == first:
                if word.startswith("--"):
                    problem = f"{flag} is followed by a flag, not by a {LIST_FLAGS[flag]}."
                    raise SetupError(f"{problem} Is a shell variable empty?")
            elif word.startswith("-"):
                spelling, first = word.replace("_", "-"), place + 1
                flag = spelling if spelling in LIST_FLAGS and spelling in repeatable else None
            elif flag:
                self._further[place] = flag

    def spread(self, but: int | None = None) -> list[str]:
        """`--api-key a b` becomes `--api-key a --api-key b`."""
        return [
            f"{self._further[place]}={word}" if place in self._further and place != but else word
            for place, word in enumerate(self._args)
        ]

    def spread_around_model(self, *, has_other: bool) -> list[str]:
        """For a command line whose MODEL, if any, ends a list. `has_other` is whether --config names one.

        A key is never taken for the model, since an error would then show it.
        """
        lasts = [place for place in self._further if place + 1 not in self._further]
        keys = [place for place in lasts if LIST_FLAGS[self._further[place]] == "key"]
        models = [place for place in lasts if _could_be_a_model(self._args[place])]
        if not models and not keys:
            return self.spread()
        if len(models) == 1 and models[0] not in keys and not has_other:
            return self.spread(but=models[0])
        flag = self._further[(models or keys)[-1]]
        noun = LIST_FLAGS[flag]
        raise SetupError(
            f"The last word after {flag} could be a {noun} or the model. "
            f"Put MODEL first, or repeat {flag} for each {noun}."
        )


def _could_be_a_model(word: str) -> bool:
    return "/" in word or os.path.isdir(word) or _OWNERLESS_ID.fullmatch(word) is not None
