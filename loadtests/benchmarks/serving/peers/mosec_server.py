from typing import Any

import common
from mosec import Server, ValidationError, Worker


class Classify(Worker):
    """One stage decodes and infers. With a stage for each, every image's floats would cross between processes."""

    def __init__(self) -> None:
        super().__init__()
        self.model = common.Model()

    def deserialize(self, data: bytes) -> Any:
        try:
            return common.preprocess(data)
        except common.BadImage as e:
            raise ValidationError(str(e)) from None

    def forward(self, xs: Any) -> Any:
        return self.model(xs) if common.BATCH > 1 else self.model([xs])[0]


if __name__ == "__main__":
    server = Server()
    server.append_worker(Classify, num=common.WORKERS, max_batch_size=common.BATCH, max_wait_time=common.WAIT_MS)
    server.run()
