"""Tell a request that only reads from one that may change something."""

import json
import re
from dataclasses import dataclass
from typing import Any
from urllib.parse import SplitResult

SAFE_METHODS = ("GET", "HEAD", "OPTIONS", "PROPFIND")
# Requests that only read, whatever their method.
READS = re.compile(
    r"""/api/(models|datasets|spaces|buckets)/.*/paths-info(/|$)    # the Hugging Face Hub
    |/git-upload-pack$                                              # git clone and fetch
    |/mlflow/[\w-]+/(search|get-latest-versions)$
    |^oauth2\.googleapis\.com/token$|^login\.microsoftonline\.com/.*/token$  # to sign in to a bucket
    |^sts\.([\w-]+\.)?amazonaws\.com/$
    |^169\.254\.169\.254/latest/api/token$""",
    re.VERBOSE,
)
# Notifications that are sent with a GET.
NOTIFIES = re.compile(
    r"""^hooks?\.|^[^/]+(/api)?/(web)?hooks?(/|$)
    |/bot\d+(:|%3A)[\w-]+/send  # Telegram
    |/api/chat\.\w+$            # Slack
    |^maker\.ifttt\.com/|^hc-ping\.com/|^cronitor\.link/|^api\.day\.app/|^ntfy\.sh/|\.ftqq\.com/""",
    re.VERBOSE,
)
GRAPHQL_QUERY = re.compile(r"\s*(query\b|\{)(?!.*\b(mutation|subscription)\b)", re.DOTALL)


@dataclass(frozen=True)
class Request:
    method: str
    url: SplitResult
    body: bytes  # or its start
    headers: frozenset[str] = frozenset()  # their names, in lower case

    @property
    def host(self) -> str:
        return self.url.hostname or ""

    @property
    def port(self) -> int:
        return self.url.port or (443 if self.url.scheme == "https" else 80)

    @property
    def path(self) -> str:
        return self.url.path

    @property
    def fields(self) -> dict[str, Any]:
        """Of a body that is JSON."""
        try:
            found = json.loads(self.body)
        except ValueError:
            return {}
        return found if isinstance(found, dict) else {}


def only_reads(request: Request) -> bool:
    address = request.host + request.path
    if request.method in SAFE_METHODS:
        return not NOTIFIES.search(address)
    if request.path.endswith("/graphql"):  # as W&B's, from which a script may fetch an artifact
        return bool(GRAPHQL_QUERY.match(str(request.fields.get("query"))))
    if request.path.endswith("/info/lfs/objects/batch"):
        return request.fields.get("operation") == "download"
    return bool(READS.search(address))
