"""How a memory limit is shared out: first the processes, models and lanes, and what is left among the budgets."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from convserve_service.models.footprint import CODE_MB, serving_mb
from convserve_service.models.store import Entry
from convserve_service.settings import Settings, SettingsError, flag

LATER_MB = 40  # what a process adds once it serves: the web framework, gRPC, and the decoders of other formats
BUFFERS_MB = 16  # what connections may buffer while the upload budget is spent
SMALL_DECODE_MB = 16  # a lane never waits for this much
PHOTO_DECODE_MB = 96  # is enough for 12 megapixels in the usual formats, which matters more than a larger batch
ACTIVATION_BYTES = 400  # for each input pixel of a batch. EfficientNet-B0 takes 320, ResNet-18 and ViT-S less
USEFUL_BATCH = 8  # on a CPU, unless the images are tiny
CONNECTION_MB, TLS_CONNECTION_MB = 0.032, 0.1
BODY_COPIES = 2  # while its images wait
PARSING_COPIES = 3  # more, of the one body that a process is parsing
LEAST_SPARE_MB = 48
CAPTURE_MB = 32  # for the images that wait to be written, in all processes
CAPTURE_INDEX_MB = 16  # in each process, while it makes room in a full capture folder
_FELT = ("max_body_mb", "max_megapixels")  # the limits that a lone client can meet


class MemoryPlan(NamedTuple):
    settings: Settings  # with `cores` and `workers` decided
    notes: tuple[str, ...] = ()


def plan_memory(settings: Settings, entries: Sequence[Entry], cores: int, count: Callable[[int], int]) -> MemoryPlan:
    """Settings that keep the server within `memory_mb`. Those that the user gave stand.

    `count` gives the number of processes for a number of cores. Raises SettingsError if the models do not fit.
    """
    limit_mb = settings.memory_mb
    if limit_mb is None:
        return MemoryPlan(settings.model_copy(update={"cores": cores, "workers": count(cores)}))

    images_mb = [entry.input_pixels * ACTIVATION_BYTES / 1e6 for entry in entries]
    image_mb = sum(images_mb)  # each model keeps the memory of its largest batch

    def spare_with(cores: int) -> float:
        workers = count(cores)
        process_mb = max(entry.resident_mb for entry in entries) + LATER_MB
        process_mb += sum(serving_mb(entry.file.size, entry.engine, math.ceil(cores / workers)) for entry in entries)
        fixed_mb = CODE_MB + BUFFERS_MB + (CAPTURE_MB + workers * CAPTURE_INDEX_MB if settings.capture else 0)
        return limit_mb - fixed_mb - workers * process_mb - cores * (max(images_mb) + SMALL_DECODE_MB)

    opening_mb = 1.5 * max(entry.file.size for entry in entries) / 1e6  # a session takes more to open than to keep
    offered, wanted_mb = cores, max(LEAST_SPARE_MB, limit_mb / 5, opening_mb)
    while not settings.cores and cores > 1 and spare_with(cores) < wanted_mb:
        cores -= 1
    spare_mb, workers = spare_with(cores), count(cores)
    if spare_mb < LEAST_SPARE_MB:
        fewer = ", or lower --cores and --workers" if cores > 1 or workers > 1 else ", or serve a smaller model"
        raise SettingsError(
            f"the models do not fit: serving them takes at least {limit_mb - spare_mb + LEAST_SPARE_MB:.0f} MB of "
            f"memory, and the limit is {limit_mb:.0f}; raise the container's limit or --memory-mb{fewer}"
        )

    def derive(name: str, value: float) -> float:
        stated: float = getattr(settings, name)
        return stated if name in settings.model_fields_set else min(stated, max(1, int(value)))

    connection_mb = TLS_CONNECTION_MB if settings.tls_cert else CONNECTION_MB
    connections = derive("max_connections", max(256, min(spare_mb / 10, 256) / workers / connection_mb))
    body_mb = derive("max_body_mb", spare_mb / 3 / (2 * BODY_COPIES + workers * PARSING_COPIES))
    parsing_mb = workers * PARSING_COPIES * body_mb
    upload_mb = max(body_mb, derive("upload_budget_mb", (spare_mb / 3 - parsing_mb) / BODY_COPIES))
    left_mb = spare_mb - BODY_COPIES * upload_mb - parsing_mb - workers * connections * connection_mb
    batch: float = settings.max_batch
    if all(entry.device == "cpu" for entry in entries):
        useful_mb = cores * max((USEFUL_BATCH - 1) * image_mb, SMALL_DECODE_MB)
        batches_mb = min(useful_mb, spare_mb / 4, left_mb - max(PHOTO_DECODE_MB, spare_mb / 4))
        batch = derive("max_batch", 1 + round(batches_mb / (cores * image_mb), 2))
        left_mb -= cores * (batch - 1) * image_mb
    stated = "decode_budget_mb" in settings.model_fields_set
    decode_mb = settings.decode_budget_mb if stated else int(max(left_mb, spare_mb / 4))
    derived = {
        "max_body_mb": body_mb,
        "max_megapixels": derive("max_megapixels", decode_mb / 2),
        "upload_budget_mb": upload_mb,
        "decode_budget_mb": decode_mb,
        "max_batch": batch,
        "max_connections": connections,
    }

    lowered = [f"--cores {cores}"] if cores < offered else []
    lowered += [f"{flag(name)} {derived[name]:g}" for name in _FELT if derived[name] < getattr(settings, name)]
    notes = [f"The memory limit of {limit_mb:.0f} MB sets {', '.join(lowered)}."] if lowered else []
    if decode_mb > left_mb:
        notes.append(f"The limits that were given can take {decode_mb - left_mb:.0f} MB more memory than there is.")
    return MemoryPlan(settings.model_copy(update={"cores": cores, "workers": workers, **derived}), tuple(notes))
