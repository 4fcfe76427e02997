from typing import Any

import common
from mosec import Server, ValidationError, Worker


class Decode(Worker):
    def deserialize(self, data: bytes) -> bytes:
        return data

    def forward(self, data: Any) -> Any:
        try:
            return common.preprocess(data)
        except common.BadImage as e:
            raise ValidationError(str(e)) from None


class Infer(Worker):
    def __init__(self) -> None:
        super().__init__()
        self.model = common.Model()

    def forward(self, xs: Any) -> Any:
        return self.model(xs)


class DecodeAndInfer(Decode, Infer):  # without batching a second stage would only add IPC
    def forward(self, data: Any) -> Any:
        return self.model([super().forward(data)])[0]


if __name__ == "__main__":
    server = Server()
    if common.BATCH > 1:
        server.append_worker(Decode, num=common.WORKERS)
        server.append_worker(Infer, num=common.WORKERS, max_batch_size=common.BATCH, max_wait_time=common.WAIT_MS)
    else:
        server.append_worker(DecodeAndInfer, num=common.WORKERS)
    server.run()
