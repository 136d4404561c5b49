"""Continuous batching: the scheduler says what runs, the decoder runs it, and each request gets its tokens."""

from collections import deque

from hotloop.inference.decoder import Decoder
from hotloop.inference.request import Request
from hotloop.inference.scheduler import Scheduler, Seated
from hotloop.inference.scoring import Scores
from hotloop.runtime.transfer import Arriving


class Engine:
    """Step it inside `with context`, from one thread at a time. To withdraw a request, set its `finished`."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self._scheduler = Scheduler(decoder.slots, decoder.packer.most_tokens, decoder.longest_burst)
        self._launched: deque[tuple[Seated, Arriving]] = deque()

    def submit(self, request: Request) -> None:
        if request.budget:
            self._scheduler.waiting.append(request)
        else:
            request.receive([])

    @property
    def busy(self) -> bool:
        return bool(self._scheduler.waiting or self._scheduler.running or self._launched)

    def step(self) -> None:
        """Queues more work and delivers what is done. If that fails, so do the requests that had started."""
        try:
            self._step()
        except BaseException:
            for seated in self._scheduler.running, *(seated for seated, _ in self._launched):
                for request in seated:
                    if not request.finished:
                        request.fail()
            self._launched.clear()
            raise

    def _step(self) -> None:
        if admitted := self._scheduler.admit():
            self._launched.append((admitted, self.decoder.prefill(admitted)))
            if self.decoder.longest_burst == 1:
                self._deliver(0)
        seated, steps = self._scheduler.burst()
        if steps:
            self._launched.append((seated, self.decoder.decode(seated, steps)))
        # Where bursts are queued, the newest keeps the device busy while the host deals with the others.
        self._deliver(1 if steps and self.decoder.longest_burst > 1 else 0)

    def _deliver(self, leaving: int) -> None:
        while len(self._launched) > leaving:
            seated, arriving = self._launched[0]
            tokens, *ranked = (part.numpy() for part in arriving.read())
            for row, (request, own) in enumerate(zip(seated, tokens.T.tolist(), strict=True)):
                if request.finished:
                    continue
                if request.top is None:
                    request.receive(own)
                else:
                    scores = Scores(*(part[:, row] for part in ranked)).with_top(request.top)
                    request.receive(own, scores.likelihoods())
            self._launched.popleft()
