from typing import Any

import common
from fastapi import FastAPI, HTTPException, Request

app = FastAPI()
model = common.Model()


@app.post("/predict")
async def predict(request: Request) -> dict[str, Any]:  # as in tutorials: inference blocks the loop, no batching
    try:
        x = common.preprocess(await request.body())
    except common.BadImage as e:
        raise HTTPException(400, str(e)) from None
    return model([x])[0]
