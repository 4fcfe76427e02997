"""The routes that look inside a model: its layer report, heat maps, filters and feature maps."""

import functools
from typing import Annotated, Any

from fastapi import Depends, FastAPI, Query, Request

from convserve.report import LayerReport
from convserve_service.api import explanations
from convserve_service.api.admission import explain_upload
from convserve_service.api.options import DEFAULT_TOP_K, checking_query
from convserve_service.api.schemas import MIN_CONFIDENCE, errors, upload_body
from convserve_service.errors import RequestError
from convserve_service.models.served_model import ServedModel
from convserve_service.service import Service

InputSize = Annotated[
    str | None, Query(alias="input", max_length=40, description="Answer for another input size, such as 3x64x64.")
]
Stage = Annotated[str | None, Query(description="Of a cascade, as the report names it. Default: the first that fits.")]
Version = Annotated[str | None, Query(description="Default: the live one.")]


def add_explain_routes(app: FastAPI, service: Service, options: dict[str, Any]) -> None:
    options = {"tags": ["inside"], **checking_query(options)}
    with_upload = {
        "responses": errors(400, 404, 408, 409, 413, 415, 500, 503),
        "openapi_extra": {"requestBody": upload_body(many=False)},
        **options,
    }

    async def named(name: str, version: Version = None) -> ServedModel:
        return service.store.get(name, version)

    @app.get("/models/{name}/report", responses=errors(400, 404, 409, 500, 503), **options)
    async def layer_report(model: Annotated[ServedModel, Depends(named)], size: InputSize = None) -> LayerReport:
        """Each layer's shape, parameters, MACs and FLOPs, for one image."""
        if size is None and model.known_report:
            return model.known_report
        return await service.explainer.run(lambda: model.layer_report(size))

    @app.get("/report", responses=errors(400, 404, 409, 500, 503), **options)
    async def default_layer_report(size: InputSize = None) -> LayerReport:
        """The layer report of the default model."""
        return await layer_report(service.store.get(None), size)

    @app.post("/models/{name}/explain", response_model=explanations.Explanation, **with_upload)
    async def explain(
        model: Annotated[ServedModel, Depends(named)],
        request: Request,
        index: Annotated[int | None, Query(ge=0, description="The class to explain. Default: the top one.")] = None,
        top_k: Annotated[int, Query(ge=1)] = DEFAULT_TOP_K,
        min_confidence: Annotated[float | None, Query(ge=0, le=1, description=MIN_CONFIDENCE)] = None,
    ) -> Any:
        """Classify one image, and show which parts of it speak for a class."""
        if index is not None and index >= (classes := len(model.classifier.card.labels)):
            raise RequestError("bad_request", f"index is {index}; this model's classes are 0 to {classes - 1}")
        view = functools.partial(
            explanations.explanation, model, index=index, top_k=top_k, min_confidence=min_confidence
        )
        return await explain_upload(service, model, request.scope, request.receive, view)

    @app.post("/models/{name}/features", response_model=explanations.FeatureMaps, **with_upload)
    async def feature_maps(
        model: Annotated[ServedModel, Depends(named)],
        request: Request,
        layer: Annotated[str, Query(description="A layer's name in the report.")],
        stage: Stage = None,
        first: Annotated[int, Query(ge=0, description="The first map to give.")] = 0,
        count: Annotated[int, Query(ge=1, le=256)] = 64,
        patches: Annotated[bool, Query(description="Draw a transformer's tokens on the grid of patches.")] = False,
    ) -> Any:
        """What a layer makes of one image."""
        view = functools.partial(
            explanations.feature_maps, model, name=layer, stage=stage, first=first, count=count, patches=patches
        )
        return await explain_upload(service, model, request.scope, request.receive, view)

    @app.get("/models/{name}/filters", responses=errors(400, 404, 409, 500, 503), **options)
    async def filters(model: Annotated[ServedModel, Depends(named)], stage: Stage = None) -> explanations.Filters:
        """The filters of the first convolution, as images."""
        service.batcher.check_room(model)
        return await service.explainer.run(lambda: explanations.filters(model, stage))
