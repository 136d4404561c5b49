"""Which requests run next, and in which slots of the cache. No tensors."""

from collections import deque

from hotloop.inference.request import Request

Seated = dict[Request, int]  # with their slots


class Scheduler:
    """First come, first served. A request joins as soon as a slot is free, whatever the others have left to do."""

    def __init__(self, slots: int, prefill_tokens: int, longest_burst: int) -> None:
        self._prefill_tokens, self._longest_burst = prefill_tokens, longest_burst
        self._free = list(reversed(range(slots)))
        self.waiting: deque[Request] = deque()
        self.running: Seated = {}

    def admit(self) -> Seated:
        """As many waiting requests as one pass over their prompts can take. That pass gives each its first token."""
        self._free_slots()
        admitted: Seated = {}
        room = self._prefill_tokens
        while self.waiting and self._free and len(self.waiting[0].prompt) <= room:
            if not (request := self.waiting.popleft()).finished:
                admitted[request] = self._free.pop()
                room -= len(request.prompt)
        self.running |= admitted
        return admitted

    def burst(self) -> tuple[Seated, int]:
        """The requests that go on, and for how many tokens before the host looks again. Some may need fewer."""
        self._free_slots()
        left = max((request.budget - request.launched for request in self.running), default=0)
        return dict(self.running), min(self._longest_burst, left)

    def _free_slots(self) -> None:
        """The device works in order, so a slot is free once its last work is queued."""
        for request in [x for x in self.running if x.finished or x.launched >= x.budget]:
            self._free.append(self.running.pop(request))
