"""Every option of the server. Each is a flag (`--max-body-mb`) and a variable (`CONVSERVE_MAX_BODY_MB`)."""

import os
import re
from pathlib import Path
from typing import Any, Self

from pydantic import Field, SecretStr, ValidationError, field_validator, model_validator
from pydantic_core import PydanticUseDefault
from pydantic_settings import BaseSettings, SettingsConfigDict

from convserve.cgroups import memory_limit_mb
from convserve.errors import ConvserveError
from convserve.runtime.devices import Device, Engine

ENV_PREFIX = "CONVSERVE_"


class SettingsError(ConvserveError):
    code = "bad_setting"


class Settings(BaseSettings):
    model_config = SettingsConfigDict(env_prefix=ENV_PREFIX, frozen=True, allow_inf_nan=False)

    host: str = Field("127.0.0.1", min_length=1, description="Address to listen on; 0.0.0.0 lets other machines in.")
    port: int = Field(8000, ge=0, le=65535, description="Port to listen on; 0 takes a free one.")
    grpc_port: int | None = Field(None, ge=0, le=65535, description="Also serve KServe's v2 protocol over gRPC here.")
    device: Device = Field("auto", description="auto takes a CUDA GPU if there is one.")
    engine: Engine = Field("auto", description="On the CPU, auto takes OpenVINO where it is faster and agrees.")
    cores: int | None = Field(None, ge=1, description="Cores to use. Default: all that the container allows.")
    workers: int | None = Field(None, ge=1, description="Processes. Default: as many as the models' speed calls for.")
    memory_mb: float | None = Field(
        None, gt=0, description="Memory to use, which the budgets and limits follow. Default: the container's limit."
    )
    max_batch: int = Field(32, ge=1, description="Most images in one run. Slow models take fewer.")
    poll_s: float = Field(1, gt=0, description="How often model folders are checked for changes.")

    max_body_mb: float = Field(100, gt=0, description="Largest request body.")
    max_megapixels: float = Field(120, gt=0, description="Largest image.")
    max_images: int = Field(256, ge=1, description="Most images in one request.")
    max_connections: int = Field(16_384, ge=16, description="In each process. Past it, the quietest are closed.")
    header_timeout_s: float = Field(10, gt=0, description="Time allowed for sending a request's headers.")
    body_timeout_s: float = Field(60, gt=0, description="Time allowed for sending a body, or reading an answer.")

    max_queue: int = Field(2048, ge=1, description="Most images that may wait for a model, in each process.")
    queue_timeout_s: float = Field(5, gt=0, description="Longest wait in a burst. In overload it is shorter.")
    upload_budget_mb: float = Field(512, gt=0, description="Memory for all request bodies and answers in flight.")
    decode_budget_mb: float = Field(2048, gt=0, description="Memory for all images that are being decoded.")
    run_timeout_s: float = Field(60, gt=0, description="A batch that takes longer fails, and so does liveness.")
    drain_delay_s: int = Field(1, ge=0, description="After SIGTERM, how long to go on serving while not ready.")

    api_key: SecretStr | None = Field(None, description="Require this bearer key for all but the probes.")
    public_metrics: bool = Field(False, description="Serve /metrics without the key.")
    cors_origins: str | None = Field(None, description="Web origins that may call the server, comma-separated.")
    tls_cert: Path | None = Field(None, description="Serve HTTPS with this PEM certificate chain.")
    tls_key: Path | None = Field(None, description="The certificate's private key, if it is in its own file.")
    access_log: bool = Field(False, description="Log every request, not only those that fail on our side.")
    traces: bool = Field(False, description="Send OpenTelemetry traces to OTEL_EXPORTER_OTLP_ENDPOINT.")

    capture: Path | None = Field(None, description="Keep the images that the model doubts in this folder, for review.")
    capture_mb: float = Field(1000, gt=0, description="Disk for captures that are not yet reviewed. The oldest go.")
    capture_share: float = Field(0.01, ge=0, le=1, description="Share of the other images that is kept, at random.")

    @field_validator("port", "grpc_port", mode="before")
    @classmethod
    def _not_a_service_link(cls, value: object) -> object:
        """Kubernetes sets CONVSERVE_PORT=tcp://... in every pod beside a Service called convserve."""
        if isinstance(value, str) and value.startswith("tcp://"):
            raise PydanticUseDefault
        return value

    @field_validator("api_key")
    @classmethod
    def _fits_a_header(cls, key: SecretStr | None) -> SecretStr | None:
        """Secret files often end in a line break. An empty key is an error, never an open server."""
        if key is None:
            return None
        if not re.fullmatch(r"[ -~]+", text := key.get_secret_value().strip()):
            raise ValueError("it must be one or more printable ASCII characters")
        return SecretStr(text)

    @field_validator("capture", mode="before")
    @classmethod
    def _empty_is_off(cls, value: object) -> object:
        """As a path, an empty variable would mean the working directory."""
        return None if value == "" else value

    @field_validator("capture")
    @classmethod
    def _can_be_a_folder(cls, path: Path | None) -> Path | None:
        if path and os.path.isfile(path):  # noqa: PTH113  # Path.is_file raises where there is no permission
            raise ValueError("it is a file; name a folder, which need not exist yet")
        return path and path.absolute()

    @model_validator(mode="after")
    def _agree(self) -> Self:
        if self.tls_key and not self.tls_cert:
            raise ValueError("--tls-key needs --tls-cert")
        if self.upload_budget_mb < self.max_body_mb:
            raise ValueError(f"--upload-budget-mb ({self.upload_budget_mb:g}) must be at least --max-body-mb")
        return self

    @classmethod
    def checked(cls, **options: Any) -> Self:
        """`options` over the environment over the defaults. Raises SettingsError, which never shows the key."""
        try:
            settings = cls(**options)
        except ValidationError as error:
            fault = error.errors()[0]
            cause = fault["msg"].removeprefix("Value error, ")
            if not fault["loc"]:
                raise SettingsError(cause) from None
            name = str(fault["loc"][0])
            where = flag(name) if name in options else ENV_PREFIX + name.upper()
            given = fault["input"]
            value = "not valid" if name == "api_key" else repr(str(given) if isinstance(given, Path) else given)
            raise SettingsError(f"{where} is {value}: {cause}") from None
        return settings.model_copy(update={"memory_mb": settings.memory_mb or memory_limit_mb()})


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")
