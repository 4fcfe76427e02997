"""A scheduler whose time stands still until a test moves it, around models that run when a test lets them."""

import asyncio
import functools
import threading

from convserve import Classifier
from convserve_service.models.served_model import ServedModel
from convserve_service.models.store import ModelStore
from convserve_service.scheduling.batcher import Batcher
from convserve_service.scheduling.explainer import Explainer
from convserve_service.scheduling.lane import Decoder
from convserve_service.scheduling.memory_budget import MemoryBudget
from convserve_service.scheduling.watchdog import Watchdog
from convserve_service.settings import Settings
from convserve_service.telemetry.model_metrics import ModelMetrics
from convserve_service.telemetry.shared_counters import SharedCounters


def on_a_loop(test):
    @functools.wraps(test)
    def run(**fixtures):
        asyncio.run(asyncio.wait_for(test(**fixtures), 60))

    return run


class SetClock:
    def __init__(self):
        self._now, self._timers = 0.0, []

    def now(self):
        return self._now

    def call_later(self, seconds, callback):
        timer = asyncio.TimerHandle(self._now + seconds, callback, (), asyncio.get_running_loop())
        self._timers.append((timer, callback))
        return timer

    def advance(self, seconds):
        end = self._now + seconds
        while due := [entry for entry in self._timers if entry[0].when() <= end]:
            timer, callback = first = min(due, key=lambda entry: entry[0].when())
            self._timers.remove(first)
            self._now = timer.when()
            if not timer.cancelled():
                callback()
        self._now = end


class Rig:
    def __init__(self, lanes=1, **options):
        settings, self.clock, self._counters = Settings(**options), SetClock(), SharedCounters()
        self.budget = MemoryBudget(self._counters, settings.decode_budget_mb, "decode_budget_mb")
        self.watchdog = Watchdog(settings.run_timeout_s, self._counters, self.clock)
        self.decoder = Decoder(settings, self.budget)
        shared = self.decoder, self.watchdog, self.clock
        self.batcher = Batcher(settings, lanes, self._counters, *shared)
        self.explainer = Explainer(ModelStore(settings, self._counters), settings.queue_timeout_s, *shared)
        self.runs = []  # the model's name, the number of images, whether on all cores, and whether on the event loop
        self.open = threading.Event()  # runs wait for it
        self.open.set()

    def model(self, path, name="m", cost_s=0.01, takes_time=False):
        """A real model that claims to need `cost_s` an image. With `takes_time`, its runs move the clock by that."""
        classifier = Classifier(path, "cpu", engine="onnxruntime")
        classifier.seconds_per_image = cost_s
        real_run = classifier.infer

        def run(pixels, want, alone=False):
            self.runs.append((name, len(pixels), alone, threading.current_thread() is threading.main_thread()))
            assert self.open.wait(30)
            self.clock._now += takes_time * cost_s * len(pixels)
            return real_run(pixels, want)

        classifier.infer = run
        return ServedModel(name, "1", classifier, ModelMetrics(self._counters, classifier))

    async def until_runs(self, count):
        while len(self.runs) < count:
            await asyncio.sleep(0.001)
