"""What the seeded tests over random calls share."""

from hypothesis import HealthCheck, Phase, settings, strategies as st

import gemmsmith

SHARES_OF_SMS = st.just(1.0) | st.floats(0, 1)
SEEDS = st.integers(0, 2**16)


def seeded(examples):
    # Shrinking is left out: it would repeat a failing GPU call hundreds of times.
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )


def sizes(most):
    aligned = st.sampled_from(range(16, most + 1, 16))
    beside_an_edge = st.sampled_from([edge + step for edge in range(64, most + 1, 64) for step in (-1, 0, 1)])
    return st.integers(1, most) | aligned | beside_an_edge


def use_share_of_sms(share):
    gemmsmith.set_num_sms(0)
    gemmsmith.set_num_sms(max(round(share * gemmsmith.get_num_sms()), 1))
