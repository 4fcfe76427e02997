"""One row of the race: tune the peers, then let all servers take turns."""

import json
import random
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.serving.measures import closed_loop, top_answers
from benchmarks.serving.model_files import ModelFiles
from benchmarks.serving.rows import ENGINES, PLAIN_INSTALL, ROWS, Row, Settings, spelled, sweep
from benchmarks.serving.servers import Entrant, Running, running, wait_until_idle
from convserve.cpus import cpu_budget
from convserve.datasets import class_indices, image_files, read_dataset

MOST_IMAGES = 2000
SWEEP_SECONDS = 3
CONTENDING = 0.8  # an engine with less than this share of the other's speed at the first settings is tuned no further


@dataclass
class RowRunner:
    name: str
    models: ModelFiles
    peers_venv: Path
    say: Callable[[str], None]

    @property
    def row(self) -> Row:
        return ROWS[self.name]

    @cached_property
    def images(self) -> list[bytes]:
        files = list(image_files(self.models.data / self.row.images))
        return [file.read_bytes() for file in random.Random(0).sample(files, min(len(files), MOST_IMAGES))]

    def build(self) -> None:
        """Make the model files that are missing, so that nothing is timed in their wake."""
        self.models.ours(self.row.network, self.row.optimised)
        for engine in ENGINES:
            self._peer_file(engine)

    def tune(self, stored: Path) -> dict[str, Settings]:
        """Each peer's best engine and settings. Trials are kept in `stored`, and only missing ones run."""
        sweeps = json.loads(stored.read_text()) if stored.exists() else {}

        def speed(peer: str, settings: Settings) -> float:
            tried, key = sweeps.setdefault(self.name, {}).setdefault(peer, {}), spelled(settings)
            if key not in tried:
                tried[key] = round(self.try_out(peer, settings), 2)
                stored.write_text(json.dumps(sweeps, indent=1) + "\n")
                self.say(f"{self.name}, sweep: {peer}, {key}: {tried[key]}")
            return self.row.speed(tried[key])

        def best(peer: str) -> Settings:
            plans = [[{"ENGINE": engine, **each} for each in sweep(self.row, cpu_budget())] for engine in ENGINES]
            enough = CONTENDING * max(speed(peer, plan[0]) for plan in plans)
            contenders = [settings for plan in plans if speed(peer, plan[0]) >= enough for settings in plan]
            return max(contenders, key=lambda settings: speed(peer, settings))

        return {peer: best(peer) for peer in self.row.peers}

    def try_out(self, peer: str, settings: Settings) -> float:
        with self._running(self._peer(peer, settings)) as server:
            return self._measure(server, SWEEP_SECONDS)["value"]

    def race(self, winners: dict[str, Settings], rounds: int, seconds: int) -> list[dict[str, Any]]:
        """Each entrant's raw results. Every turn is a fresh process, and every round starts further down the list."""
        file = self.models.ours(self.row.network, self.row.optimised)
        served = {source: self.models.in_folder(file) if source == "folder" else file for source in self.row.sources}
        lineup = [
            (Entrant("convserve", path, settings), source, settings)
            for source, path in served.items()
            for settings in (Settings(), PLAIN_INSTALL)
        ]
        lineup += [(self._peer(peer, settings), "file", settings) for peer, settings in winners.items()]
        results: list[dict[str, Any]] = [
            {"server": entrant.server, "source": source, "settings": settings, "rounds": []}
            for entrant, source, settings in lineup
        ]
        turns = [(entrant, result) for (entrant, *_), result in zip(lineup, results, strict=True)]
        for number in range(rounds):
            first = number * len(turns) // rounds
            for entrant, result in turns[first:] + turns[:first]:
                with self._running(entrant) as server:
                    figures = {"ready_s": server.ready_s, "idle_mb": server.memory_mb()}
                    figures |= self._measure(server, seconds) | {"loaded_mb": server.memory_mb()}
                    engine = server.engine() if entrant.server == "convserve" else entrant.settings["ENGINE"]
                    if number == 0 and self.row.scoring_images:
                        result |= self._score(server, self.models.data / self.row.scoring_images)
                rounded = {name: round(value, 3) for name, value in figures.items()}
                result["rounds"].append({"engine": engine, **rounded})
                who = f"{entrant.server} on {engine}, from a {result['source']}"
                self.say(f"{self.name}, round {number + 1} of {rounds}: {who}: {spelled(rounded)}")
        return results

    def _peer_file(self, engine: str) -> Path:
        network = self.row.network
        return self.models.int8(network, engine, self.peers_venv) if self.row.optimised else self.models.plain(network)

    def _peer(self, peer: str, settings: Settings) -> Entrant:
        return Entrant(
            peer, self._peer_file(str(settings["ENGINE"])), self.models.preprocessing(self.row.network) | settings
        )

    def _running(self, entrant: Entrant) -> AbstractContextManager[Running]:
        return running(entrant, self.peers_venv, self.images[0])

    def _measure(self, server: Running, seconds: int) -> dict[str, float]:
        """After a warm-up that fills every worker's batches, and lets a server finish what it compiles on demand."""
        for _ in range(3):
            top_answers(server, self.images[: max(4, 2 * self.row.connections)], self.row.connections)
            wait_until_idle(server)
        result = closed_loop(server, self.images, self.row.connections, seconds)
        value = result.median_ms if self.row.measure == "latency" and result.good_per_s else result.good_per_s
        return {"value": value, "errors": result.errors}

    def _score(self, server: Running, folder: Path) -> dict[str, float]:
        every = read_dataset(folder).scoring_samples
        samples = every[:: -(-len(every) // MOST_IMAGES)]
        answers = top_answers(server, [sample.path.read_bytes() for sample in samples], 16)
        truths = class_indices(samples, self.models.card(self.row.network))
        right = sum(answer == truth for answer, truth in zip(answers, truths, strict=True))
        return {"top1": right / len(samples), "scored_images": len(samples)}
