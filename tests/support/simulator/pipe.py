"""A connection in virtual time."""

from collections import deque


class Pipe:
    """Runs actions one after another, each after a delay. While it is held they wait."""

    def __init__(self, after, delay):
        self._after = after
        self._delay = delay
        self._actions = deque()
        self._moving = False
        self.held = False

    @property
    def busy(self):
        return bool(self._actions)

    def put(self, action):
        self._actions.append(action)
        self._move()

    def clear(self):
        self._actions.clear()

    def let_go(self):
        self.held = False
        self._move()

    def _move(self):
        if self._actions and not self._moving and not self.held:
            self._moving = True
            self._after(self._delay(), self._arrive)

    def _arrive(self):
        self._moving = False
        if self._actions and not self.held:
            self._actions.popleft()()
        self._move()
