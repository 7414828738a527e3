import enum
import gc
import logging
import signal
import sys
import weakref

from torchext.observation import Ran, observing

TORCHS = {"__name__": "torch.something"}
exec("def call(function, *arguments): return function(*arguments)", TORCHS)
call = TORCHS["call"]


def inner():
    pass


def outer():
    inner()


def unseen():
    pass


class Mode(enum.Enum):
    ONE = 1

    @classmethod
    def _missing_(cls, value):
        return cls.ONE


def names(codes):
    return {code.co_name for code in codes}


def test_it_sees_what_torch_calls_directly_or_through_pythons_library():
    logger, tracer = logging.Logger("own"), sys.gettrace()
    logger.addFilter(lambda _: False)
    with observing(ran := Ran()):
        outer()
        call(outer)
        call(Mode, "other")
        call(logger.error, "a filter shapes nothing")
        with observing(None):
            call(unseen)
        with observing(nested := Ran()):
            call(outer)
    call(unseen)
    assert (names(ran.foreign), names(nested.foreign)) == ({"outer", "_missing_"}, {"outer"})
    assert (ran.torchs, sys.gettrace()) == ({call.__code__: TORCHS}, tracer)


def test_what_only_interrupts_torch_does_not_count():
    heard = []

    def hear(*arguments):
        heard.append(len(arguments))

    before, holder = signal.signal(signal.SIGUSR1, hear), [set()]
    reference = weakref.ref(holder[0], hear)
    gc.callbacks.append(hear)
    with observing(ran := Ran()):
        call(holder.clear)
        call(signal.raise_signal, signal.SIGUSR1)
        call(gc.collect, 0)
    gc.callbacks.remove(hear)
    signal.signal(signal.SIGUSR1, before)
    assert (sorted(heard)[:4], reference(), ran.foreign) == ([1, 2, 2, 2], None, {})
