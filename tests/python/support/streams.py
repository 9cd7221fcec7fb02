"""Streams and graphs. On the CPU they do nothing, so that the same test runs there."""

import torch


def side_stream(device):
    """A new stream that starts after the work queued so far, and a function that makes it current in a `with`."""
    module = torch.get_device_module(device)
    stream = module.Stream()
    stream.wait_stream(module.current_stream())
    return lambda: module.stream(stream)


def synchronize(device):
    torch.get_device_module(device).synchronize()


def stall(device):
    """Holds up the current stream for some milliseconds, so that the work queued next runs back to back."""
    if device.type == "cuda":
        torch.cuda._sleep(20_000_000)


def capture(device, work):
    """Records `work` without running it, and returns a function that replays it on the current stream."""
    if device.type != "cuda":
        return work
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        work()
    return graph.replay
