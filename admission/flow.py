"""How fast one pool's queue moves, by which waits are foretold and requests refused early."""

from typing import TYPE_CHECKING

from admission.claim import Job
from admission.decay import Rate
from admission.request import Outcome

if TYPE_CHECKING:
    from admission.pool import PoolState

_WINDOW_S = 10.0
# How fast the queue moves is unknown until this many requests have left it.
_GRANTS_TO_JUDGE = 20
# A request is refused early only if the queue would fail it even at this multiple of its pace.
_BENEFIT_OF_DOUBT = 2.0


class _Spell:
    """How the queue has moved since it was last empty."""

    def __init__(self, now: float) -> None:
        self.since = now
        self.grants = 0
        self.granted = Rate(_WINDOW_S, now)
        self.granted_on_time = Rate(_WINDOW_S, now)


class Flow:
    """Every rate here is in GPU seconds."""

    def __init__(self, pool: "PoolState", now: float) -> None:
        self.finished = Rate(_WINDOW_S, now)
        self._pool = pool
        self._granted = Rate(_WINDOW_S, now)
        self._spell = _Spell(now)
        self._paper_queue_s, self._paper_queue_at = 0.0, now

    def start_spell(self, now: float) -> None:
        self._spell = _Spell(now)

    def granted(self, job: Job, now: float) -> None:
        self._granted.add(job.cost_s, now)
        if self._pool.queue.waiting:
            spell = self._spell
            spell.grants += 1
            spell.granted.add(job.cost_s, now)
            if job.ticket.slo.ttft_s is not None and not job.ticket.late:
                spell.granted_on_time.add(job.cost_s, now)

    def drain_s(self, now: float, *, background: bool) -> float:
        """About how long the present queue would take to start."""
        queues = self._pool.queue.in_the_way(background=background)
        return sum(queue.work_s for queue in queues) / self._pace(self._granted, now)

    def hopeless(self, job: Job, now: float) -> bool:
        """Whether a waiting job clearly cannot start before its deadline."""
        ticket, spell = job.ticket, self._spell
        spell_s = now - spell.since
        if spell.grants < _GRANTS_TO_JUDGE or spell_s < 1.0 or not job.lengths.settled:
            return False
        pace = self._pace(spell.granted, now)
        # Arrivals that are on time go first. That is likely to last about as long as it has lasted.
        lasting = min(1.0, spell_s / max(ticket.deadline - ticket.arrived_at, 1e-3))
        taken = spell.granted_on_time.per_second(now) * lasting if ticket.late else 0.0
        left = max(pace - taken, 0.05 * pace)
        ahead_s = self._pool.queue.work_ahead_s(job)
        return ahead_s > _BENEFIT_OF_DOUBT * left * (ticket.deadline - now)

    def would_have(self, job: Job, now: float) -> str:
        """In observe mode: the fate of a job that does not fit, by a queue kept only on paper."""
        pace = self._pace(self.finished, now)
        self._paper_queue_s = max(0.0, self._paper_queue_s - (now - self._paper_queue_at) * pace)
        self._paper_queue_at = now
        if self._paper_queue_s / pace >= job.ticket.deadline - now:
            return Outcome.QUEUE_TIMEOUT.value
        self._paper_queue_s += job.cost_s
        return "queued"

    def _pace(self, rate: Rate, now: float) -> float:
        """The floor keeps a pool that was idle from looking stuck."""
        return max(rate.per_second(now), 0.05 * max(len(self._pool.usable), 1))
