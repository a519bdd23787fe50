import pytest

from admission import reporting
from admission.policy import Mode
from tests.admission.driver import Driver, info, policy, route
from tests.admission.simulated import SLO, simulate, traffic


def test_demand_holds_through_an_outage_and_follows_the_traffic_again_afterwards():
    driver = Driver(policy(), {f"main/{n}": info() for n in range(4)})

    def demands(seconds, per_second):
        seen = []
        for _ in range(seconds):
            for _ in range(per_second):
                driver.finish(driver.run(2000))
                driver.wait(1 / per_second)
            seen.append(reporting.pool_statuses(driver.controller, driver.now)[0].demand_replicas)
        return seen

    def set_available(available):
        for backend in driver.controller.backends.values():
            driver.controller.set_available(backend, available, driver.now)

    steady = demands(30, 20)[-1]
    set_available(False)
    during = demands(90, 20)
    set_available(True)
    assert min(during + demands(90, 20)) > 0.9 * steady > 0
    assert demands(90, 2)[-1] < 0.2 * steady


def test_a_backlog_that_observe_mode_lets_into_an_engine_is_no_demand_for_replicas():
    def demand(mode):
        seen = []

        def watch(simulation, controller):
            def look():
                seen.extend(reporting.pool_statuses(controller, simulation.clock.now))

            simulation.clock.at(14, look)

        routes = [route(slo=SLO, mode=mode)]
        simulate(traffic(60, 15), routes=routes, window_s=(14, 15), before=watch)
        return seen[0].demand_replicas

    assert demand(Mode.OBSERVE) == pytest.approx(demand(Mode.ENFORCE), rel=0.15)
