"""SM limits to test under."""

import gemmsmith


def each_sm_limit(device, limits=(1, 2, 3, 7, 16, 57, 113, 114)):
    """Sets each limit in turn, and then none. The CPU backend takes no notice of them, so there one will do."""
    gemmsmith.set_num_sms(0)
    most = gemmsmith.get_num_sms() if device.type == "cuda" else 1
    for limit in [*(limit for limit in limits if limit <= most), 0]:
        gemmsmith.set_num_sms(limit)
        yield limit


def verify_at_sm_limits(device, gemm):
    for limit in each_sm_limit(device):
        try:
            gemm.verify()
        except AssertionError as error:
            raise AssertionError(f"with a limit of {limit} SMs: {error}") from error
