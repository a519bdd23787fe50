import math
import random

from admission.estimators.steadiness import Steadiness


def after(errors, steadiness=None):
    steadiness = steadiness or Steadiness()
    for error in errors:
        steadiness.observe(math.exp(error), 1.0)
    return steadiness


def test_errors_of_timing_get_no_margin():
    rng = random.Random(1)
    steadiness = after(rng.gauss(0, 0.04) for _ in range(200))
    assert (steadiness.aim, steadiness.wander_per_s) == (1, 0)


def test_spells_of_another_speed_get_a_margin_until_they_stop():
    steadiness = after(([0.07] * 8 + [-0.07] * 8) * 5)
    assert 0.8 < steadiness.aim < 0.9 and steadiness.wander_per_s > 0
    assert after([0.0] * 100, steadiness).aim == 1


def test_one_stall_gets_no_margin_and_no_wandering_takes_all_of_the_target():
    assert after([0.0] * 20 + [3.0] + [0.0] * 5).aim == 1
    assert after([3.0] * 50).aim == 0.7


def test_a_model_that_is_steadily_too_slow_gets_no_margin():
    assert after([-0.15] * 50).aim == 1
