"""What requests are charged adds up to the time that the engine was busy."""

import pytest

from admission.request import Event, Outcome
from capacity.engine import Engine
from capacity.workloads import Group, Lengths
from tests.admission.driver import Driver, policy
from tests.admission.simulated import TRAFFIC, simulate, traffic

ONE_TOKEN = Group("one", Lengths(300, 0.5), Lengths(1, 0))


@pytest.mark.parametrize(
    ("group", "rate_rps", "streaming"),
    [(TRAFFIC, 0.5, True), (TRAFFIC, 5, False), (TRAFFIC, 14, True), (ONE_TOKEN, 20, False)],
)
def test_the_charges_add_up_to_the_engines_busy_time(group, rate_rps, streaming, monkeypatch):
    steps_s, charges_s = [], []
    start_step = Engine.start_step

    def timed_step(engine):
        steps_s.append(start_step(engine))
        return steps_s[-1]

    def watch(simulation, controller):
        controller.subscribe(Event.END, lambda ticket: charges_s.append(ticket.charge.gpu_s))

    monkeypatch.setattr(Engine, "start_step", timed_step)
    schedule = traffic(rate_rps, 20, group=group, streaming=streaming)
    simulate(schedule, window_s=(0, 20), before=watch)
    assert sum(charges_s) == pytest.approx(sum(filter(None, steps_s)), rel=0.1)


@pytest.mark.parametrize("outcome", [Outcome.CLIENT_STALLED, Outcome.BACKEND_TIMEOUT])
def test_an_answer_that_stands_still_is_charged_for_its_tokens_and_not_for_the_wait(outcome):
    driver = Driver(policy())
    ticket = driver.run()
    driver.wait(60)
    driver.finish(ticket, outcome, output_tokens=20)
    step_s = driver.backend().latency.lone_step_s
    assert ticket.charge.gpu_s == pytest.approx(20 * step_s, rel=0.1)
