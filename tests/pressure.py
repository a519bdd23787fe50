"""Makes a gateway in this process ask for a `stream_interval`, without using up the CPU."""

from admission.stream_interval import IntervalControl


class _Pressed(IntervalControl):
    """It wants the same whatever the load, and takes each backend for a full, plain one."""

    def note_load(self, busy, took_s):
        pass

    def choose(self, pace, itl_s, timeout_s, now):
        return super().choose(
            pace._replace(streams=100, tokens_per_event=1.0), itl_s, timeout_s, now
        )


def press(gateway, tokens):
    gateway.controller.limiter.intervals = control = _Pressed()
    control.wanted = tokens


def takes_interval(gateway):
    backends = gateway.controller.backends.values()
    return all(map(gateway.fleet.takes_stream_interval, backends))
