"""Faults for the proof to find. Each function plants one in every process of a run."""

import os
import signal
import time

from kvrack import _native


def _wrap_workers(after_load=lambda layers: None, before_step=lambda worker: None):
    sound = _native.Worker

    class Faulty:
        def __init__(self, store, geometry, rank, groups, *rest, **tuning):
            self._worker = sound(store, geometry, rank, groups, *rest, **tuning)
            self._layers = groups[0]

        def __getattr__(self, name):
            return getattr(self._worker, name)

        def begin(self, plan):
            before_step(self._worker)
            self._worker.begin(plan)

        def poll(self, milliseconds):
            finished = self._worker.poll(milliseconds)
            if any(loaded for _, _, loaded in finished):
                after_load(self._layers)
            return finished

    _native.Worker = Faulty


def wrong_byte():
    """A load leaves one wrong value in each block of the upper half."""

    def spoil(layers):
        layers[-1][len(layers[-1]) // 2 :, -1, -1, -1] += 1

    _wrap_workers(after_load=spoil)


def stray_byte():
    """A load changes one value of a block that it was not given."""

    def spoil(layers):
        layers[0][0, 0, 0, 0] += 1

    _wrap_workers(after_load=spoil)


def dropped_saves():
    _wrap_workers(before_step=lambda worker: worker.set_suspended(True))


def stall():
    """Each step stalls the engine, and timings are judged as on a GPU."""
    from gpu_proof.machine import Host

    Host.judge = lambda self, holds: holds
    _wrap_workers(before_step=lambda worker: time.sleep(0.06))


def dead_link_and_one_stream():
    """A plain copy moves nothing, and the control cannot name a wrong stream."""
    import torch
    from gpu_proof.machine import Host

    copy, named_stream = torch.Tensor.copy_, Host.named_stream
    torch.Tensor.copy_ = lambda to, source, **options: to if options else copy(to, source)
    Host.named_stream = lambda self, is_right: named_stream(self, True)


def crash():
    _wrap_workers(after_load=lambda layers: os.abort())


def hang_up():
    """The terminal goes away while a part waits for ever."""
    # Tests that run under nohup would pass on that the signal is ignored.
    signal.signal(signal.SIGHUP, signal.SIG_DFL)

    def wait(layers):
        os.kill(os.getppid(), signal.SIGHUP)
        signal.pause()

    _wrap_workers(after_load=wait)
