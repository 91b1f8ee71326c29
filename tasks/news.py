"""How a queue's worker tells the cluster run what it has, through the Prefect API alone."""

import base64
import contextlib
import time
import zlib
from typing import Self
from uuid import UUID

import httpx
from prefect.client.orchestration import SyncPrefectClient
from pydantic import BaseModel

from npuval.models import NodeReport

_PREFIX = "npuval-news-"


class News(BaseModel):
    """All that a worker has so far. It travels as a flow run input, which the UI does not show."""

    node: NodeReport
    share_done: float = 0
    finished: bool = False
    usage_error: str | None = None

    def send(self, client: SyncPrefectClient, flow_run_id: UUID) -> None:
        packed = base64.b64encode(zlib.compress(self.model_dump_json().encode())).decode()
        key = f"{_PREFIX}{int(self.finished)}-{time.monotonic_ns():020}"
        client.create_flow_run_input(flow_run_id, key, f'"{packed}"')

    @classmethod
    def take(cls, client: SyncPrefectClient, flow_run_id: UUID) -> Self | None:
        """The latest that waits. All that waited is deleted from the server."""
        sent = client.filter_flow_run_input(flow_run_id, _PREFIX, 200, set())
        if not sent:
            return None
        sent.sort(key=lambda news: news.key)
        latest = cls.model_validate_json(zlib.decompress(base64.b64decode(sent[-1].decoded_value)))
        # Oldest first, so that whatever an error leaves behind still ends with the latest.
        with contextlib.suppress(httpx.HTTPError):
            for news in sent:
                client.delete_flow_run_input(flow_run_id, news.key)
        return latest
