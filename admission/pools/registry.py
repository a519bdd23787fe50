"""Which backends there are, in which pools, and whether they can be used."""

from collections.abc import Callable

from admission.job import Constraints, Job
from admission.ledger.ledger import ClusterShare, Ledger
from admission.ledger.reconciler import Reconciler
from admission.loop_lag import LoopMonitor
from admission.policy import Policy, Pool
from admission.pools.pool import PoolState
from admission.signals import BackendInfo, EngineLoad


class BackendRegistry:
    def __init__(self, loop: LoopMonitor, on_change: Callable[[], None]) -> None:
        """`on_change` is called when a backend comes, goes, or changes in health or description."""
        self.pools: dict[str, PoolState] = {}
        self.backends: dict[str, Ledger] = {}
        self.reconcilers: dict[Ledger, Reconciler] = {}
        self._loop = loop
        self._on_change = on_change
        self._first_share: ClusterShare | None = None

    def configure(self, policy: Policy, now: float) -> None:
        for name, pool in policy.pools.items():
            self.pools.setdefault(name, PoolState(pool, now)).configure(policy)
        # A backend that moves to another pool goes on serving, with all that was learned of it.
        for name, pool in policy.pools.items():
            for address in pool.backends:
                if address in self.backends and self.backends[address].pool != name:
                    self.add(address, name, now)
        for name in self.pools.keys() - policy.pools.keys():
            for backend in list(self.pools[name].backends):
                self.remove(backend)
            del self.pools[name]

    def start_backends_with(self, share: ClusterShare) -> None:
        """Among several gateways, a new backend is not ours to fill until a share is agreed."""
        self._first_share = share

    def add(self, name: str, pool_name: str, now: float) -> Ledger:
        """A backend that comes back while its old requests still run keeps its ledger."""
        pool = self.pools[pool_name]
        backend = self.backends.get(name)
        if backend is None:
            backend = self.backends[name] = Ledger(name, pool.pool, now)
            reconciler = self.reconcilers[backend] = Reconciler(backend, self._loop)
            backend.on_tick = reconciler.tick
            backend.set_cluster(self._first_share)
            if peer := next((b for b in pool.backends if b.latency.settled), None):
                backend.latency.adopt(peer.latency.export())
        if backend.leaving or backend not in pool.backends:
            self._leave_pool(backend)
            backend.leaving = False
            backend.configure(pool.pool)
            pool.backends.append(backend)
            self._note_time(backend, now)
            self._refresh(pool)
        return backend

    def remove(self, backend: Ledger) -> None:
        backend.leaving = True
        self._leave_pool(backend)
        self.drop_if_gone(backend)

    def drop_if_gone(self, backend: Ledger) -> None:
        if backend.leaving and not backend.reservations and backend in self.reconcilers:
            del self.backends[backend.name], self.reconcilers[backend]
            backend.on_tick = None
            backend.prefixes.forget()  # an ended request's lease may keep the ledger alive

    def describe(self, backend: Ledger, info: BackendInfo) -> None:
        if info == backend.info:
            return
        if backend.info is not None and info.kv_cache_tokens != backend.info.kv_cache_tokens:
            backend.forget_limits()
        backend.info = info
        pool = self.pools.get(backend.pool)
        backend.configure(pool.pool if pool else Pool(backend.pool, ()))
        self._changed(backend)

    def observe_load(self, backend: Ledger, load: EngineLoad, now: float) -> None:
        self._note_time(backend, now)
        if reconciler := self.reconcilers.get(backend):
            backend.advance(now)
            reconciler.scraped(load, now)
            backend.recheck()
            self.look_first_at(backend)

    def look_first_at(self, backend: Ledger) -> None:
        """Its gates may have opened."""
        if pool := self.pools.get(backend.pool):
            pool.look_first_at(backend)

    def set_available(self, backend: Ledger, available: bool, now: float) -> None:
        self._note_time(backend, now)
        if available != backend.available:
            backend.available = available
            if available and backend.has_served:
                backend.recovered_at = now
                backend.prefixes.forget()
                backend.forget_limits()
            self._changed(backend)

    def set_draining(self, backend: Ledger, draining: bool) -> None:
        if draining != backend.draining:
            backend.draining = draining
            self._changed(backend)

    def candidates(self, pool_name: str, constraints: Constraints) -> list[Ledger]:
        """A reload may have taken the pool away."""
        pool = self.pools.get(pool_name)
        return pool.candidates(constraints).all if pool else []

    def has_backend(self, job: Job, constraints: Constraints) -> bool:
        """In its pool, or to borrow."""
        if self.candidates(job.pool, constraints):
            return True
        return any(self.candidates(name, constraints) for name in job.route.borrow)

    def is_worth_waiting(self, job: Job) -> bool:
        """A backend that a reload has just added counts, since it is read at once."""
        if job.route.background or self.has_backend(job, job.constraints):
            return True
        if (pool := self.pools[job.pool]).pool.scale_to_zero and not pool.usable:
            return True
        return any(self.pools[name].unread for name in (job.pool, *job.route.borrow))

    def _note_time(self, backend: Ledger, now: float) -> None:
        if pool := self.pools.get(backend.pool):
            pool.demand.note_time(now)

    def _changed(self, backend: Ledger) -> None:
        backend.recheck()
        if pool := self.pools.get(backend.pool):
            self._refresh(pool)

    def _refresh(self, pool: PoolState) -> None:
        pool.refresh()
        self._on_change()

    def _leave_pool(self, backend: Ledger) -> None:
        backend.prefixes.list_in(None)
        pool = self.pools.get(backend.pool)
        if pool is not None and backend in pool.backends:
            pool.backends.remove(backend)
            self._refresh(pool)
