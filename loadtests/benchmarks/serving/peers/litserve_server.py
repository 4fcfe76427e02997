import os
import signal
from typing import Annotated, Any

import common
import litserve as ls
from fastapi import Body, HTTPException


class Api(ls.LitAPI):
    def setup(self, device: str) -> None:
        self.model = common.Model()

    def decode_request(self, request: Annotated[bytes, Body(media_type="image/jpeg")]) -> Any:
        try:
            return common.preprocess(request)
        except common.BadImage as e:
            raise HTTPException(400, str(e)) from None  # with BATCH>1 this fails the whole batch

    def predict(self, x: Any) -> Any:
        return self.model(x) if self.max_batch_size > 1 else self.model([x])[0]


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # else SIGTERM orphans every child
    api = Api(max_batch_size=common.BATCH, batch_timeout=common.WAIT_MS / 1000 if common.BATCH > 1 else 0)
    server = ls.LitServer(
        api,
        accelerator="cpu",
        devices=1,
        workers_per_device=common.WORKERS,
        fast_queue=os.environ.get("FAST_QUEUE") == "1",
    )
    server.run(
        host="127.0.0.1",
        port=common.PORT,
        num_api_servers=int(os.environ.get("API_SERVERS", 1)),
        log_level="warning",
        access_log=False,
        generate_client_file=False,
    )
