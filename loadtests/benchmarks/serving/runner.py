"""One row of the race: tune the peers, then let all servers take turns."""

import json
import random
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.serving.measures import closed_loop, highest_rate, top_answers
from benchmarks.serving.model_files import ModelFiles
from benchmarks.serving.rows import PEERS, PLAIN, ROWS, Row, sweep
from benchmarks.serving.servers import Entrant, Running, running, wait_until_idle
from convserve.cpus import cpu_budget
from convserve.datasets import class_indices, image_files, read_dataset
from convserve.model.card import ModelCard
from convserve.runtime.classifier import Classifier
from convserve.terminal import note

MOST_IMAGES = 2000
SWEEP_SECONDS = 3


@dataclass
class RowRunner:
    name: str
    data: Path
    models: ModelFiles
    peers_venv: Path

    @property
    def row(self) -> Row:
        return ROWS[self.name]

    @cached_property
    def card(self) -> ModelCard:
        return Classifier(self.models.ours(self.row.network), "cpu").card

    @cached_property
    def images(self) -> list[bytes]:
        files = list(image_files(self.data / self.row.images))
        return [file.read_bytes() for file in random.Random(0).sample(files, min(len(files), MOST_IMAGES))]

    def tune(self, stored: Path) -> dict[str, dict[str, int]]:
        """Each peer's best settings on the plain export. Sweeps are kept in `stored`, and only missing ones run."""
        if self.row.tuned_as:
            return RowRunner(self.row.tuned_as, self.data, self.models, self.peers_venv).tune(stored)
        sweeps = json.loads(stored.read_text()) if stored.exists() else {}
        tried = sweeps.setdefault(self.name, {})
        for peer in PEERS:
            if peer not in tried:
                tried[peer] = [self._try(peer, settings) for settings in sweep(self.row, peer, cpu_budget())]
                stored.write_text(json.dumps(sweeps, indent=1) + "\n")
        best = min if self.row.measure == "latency" else max
        return {peer: best(tried[peer], key=lambda trial: trial["value"])["settings"] for peer in PEERS}

    def race(self, winners: dict[str, dict[str, int]], rounds: int, seconds: int) -> list[dict[str, Any]]:
        """Each entrant's raw results. Every turn is a fresh process, and every round starts further down the list."""
        entrants = [self._entrant(server, file, winners.get(server, {})) for server, file in self.row.entrants()]
        results: list[dict[str, Any]] = [
            {"server": server, "file": file, "settings": winners.get(server, {}), "rounds": []}
            for server, file in self.row.entrants()
        ]
        turns = list(zip(entrants, results, strict=True))
        for number in range(rounds):
            first = number * len(turns) // rounds
            for entrant, result in turns[first:] + turns[:first]:
                with self._running(entrant) as server:
                    figures = {"ready_s": server.ready_s, "idle_mb": server.memory_mb()}
                    self._warm_up(server)
                    figures |= self._measure(server, seconds, number) | {"loaded_mb": server.memory_mb()}
                    if number == 0 and self.row.scoring_images:
                        result |= self._score(server, self.data / self.row.scoring_images)
                result["rounds"].append({name: round(value, 3) for name, value in figures.items()})
                note(f"{self.name}, round {number + 1}: {result['server']} on {result['file']}: {result['rounds'][-1]}")
        return results

    def _entrant(self, server: str, file: str, settings: dict[str, int]) -> Entrant:
        path = self.models.plain(self.row.network) if file == PLAIN else self.models.ours(file)
        return Entrant(server, path, file == PLAIN, self.card.resize, settings)

    def _running(self, entrant: Entrant) -> AbstractContextManager[Running]:
        return running(entrant, self.peers_venv, self.images[0])

    def _try(self, peer: str, settings: dict[str, int]) -> dict[str, Any]:
        with self._running(self._entrant(peer, PLAIN, settings)) as server:
            self._warm_up(server)
            value = round(self._measure(server, SWEEP_SECONDS, 0)["value"], 2)
        note(f"{self.name}, sweep: {peer} {settings}: {value}")
        return {"settings": settings, "value": value}

    def _warm_up(self, server: Running) -> None:
        top_answers(server, self.images[: max(4, self.row.connections)], self.row.connections)
        wait_until_idle(server)

    def _measure(self, server: Running, seconds: int, seed: int) -> dict[str, float]:
        if self.row.measure == "slo":
            capacity = closed_loop(server, self.images, self.row.connections, 1).good_per_s
            wait_until_idle(server)
            return {"value": highest_rate(server, self.data / self.row.images, 0.7 * capacity, seconds, seed)}
        result = closed_loop(server, self.images, self.row.connections, seconds)
        value = result.median_ms if self.row.measure == "latency" else result.good_per_s
        return {"value": value, "errors": result.errors}

    def _score(self, server: Running, folder: Path) -> dict[str, float]:
        every = read_dataset(folder).scoring_samples
        samples = every[:: -(-len(every) // MOST_IMAGES)]
        answers = top_answers(server, [sample.path.read_bytes() for sample in samples], 16)
        right = sum(answer == truth for answer, truth in zip(answers, class_indices(samples, self.card), strict=True))
        return {"top1": right / len(samples), "scored_images": len(samples)}
