"""What a load test is asked to do, checked before anything is sent."""

import re
from functools import cached_property
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from yarl import URL

from convserve.errors import ConvserveError
from convserve_loadtests.protocols import Protocol
from convserve_loadtests.shapes import Shape
from convserve_loadtests.thresholds import FigureBound, LatencyBound, latency_bound, threshold

DEFAULT_RATE = 20.0
MAX_RATE = 100_000.0
MAX_REQUESTS = 20_000_000  # every request is kept, so that percentiles are exact


class LoadSettings(BaseModel):
    """A field's name is its option's, plus the unit."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    url: str
    images: Path
    rate: float | None = Field(default=None, gt=0, le=MAX_RATE)
    concurrency: int | None = Field(default=None, ge=1, le=10_000)
    duration_s: float = Field(gt=0, le=86_400)
    shape: Shape = "steady"
    protocol: Protocol = "raw"
    slo: tuple[str, ...] = ()
    trials: int = Field(default=10, ge=1, le=100)
    require: tuple[str, ...] = ()
    timeout_s: float = Field(default=10, gt=0, le=3600)
    max_connections: int = Field(default=1000, ge=1, le=60_000)
    max_images_mb: float = Field(default=512, gt=0)
    header: tuple[str, ...] = ()
    labels: Path | None = None
    seed: int = Field(default=0, ge=0)

    @classmethod
    def checked(cls, **options: object) -> Self:
        try:
            return cls.model_validate(options)
        except ValidationError as error:
            fault = error.errors()[0]
            option = str(fault["loc"][0]).removesuffix("_s").replace("_", "-")
            raise ConvserveError(f"--{option} is {fault['input']}: {fault['msg'].lower()}") from None

    @cached_property
    def address(self) -> URL:
        try:
            address = URL(self.url)
            if address.scheme in ("http", "https") and address.host and address.host.encode("idna"):
                return address
        except ValueError:
            pass
        raise ConvserveError(f"{self.url!r} is not an HTTP address; write it as http://127.0.0.1:8000")

    @cached_property
    def headers(self) -> dict[str, str]:
        found = [re.fullmatch(r"([A-Za-z0-9_-]+): *([ -~]*)", line) for line in self.header]
        if not all(found):  # the value is not shown, because it is often a secret
            raise ConvserveError("a --header is not of the form 'Name: value', in printable ASCII")
        return {match[1].title(): match[2] for match in found if match}

    @cached_property
    def slo_bounds(self) -> list[LatencyBound]:
        return [latency_bound(text) for text in self.slo]

    @cached_property
    def thresholds(self) -> list[LatencyBound | FigureBound]:
        return [threshold(text) for text in self.require]

    @property
    def max_rate(self) -> float:
        return min(MAX_RATE, MAX_REQUESTS / self.duration_s)

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.address.user and "Authorization" in self.headers:
            raise ConvserveError("the URL and a --header both carry credentials; give one of them")
        if self.headers.keys() & {"Content-Length", "Transfer-Encoding"}:
            raise ConvserveError("Content-Length and Transfer-Encoding follow from each image; drop that --header")
        if self.rate and self.concurrency:
            raise ConvserveError("--rate is an open loop and --concurrency a closed one; give one of them")
        if self.slo and (self.concurrency or self.shape != "steady"):
            raise ConvserveError("--slo searches over steady rates; leave out --concurrency and --shape")
        if self.rate and self.rate > self.max_rate:
            raise ConvserveError(
                f"--rate and --duration plan {self.rate * self.duration_s:,.0f} requests; "
                f"the limit is {MAX_REQUESTS:,}, so lower one of them"
            )
        for bound in (*self.slo_bounds, *self.thresholds):
            if isinstance(bound, LatencyBound) and bound.seconds >= self.timeout_s:
                raise ConvserveError(f"{bound.text} is not below the time-out of {self.timeout_s:g} s; raise --timeout")
        return self
