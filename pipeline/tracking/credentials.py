"""A tracker's credentials come only from the environment, and its errors may repeat them."""

import os
import re
from urllib.parse import unquote

_SECRETS = ("MLFLOW_TRACKING_PASSWORD", "MLFLOW_TRACKING_TOKEN", "DATABRICKS_TOKEN", "DATABRICKS_CLIENT_SECRET")
_USER = re.compile(r"(?<=://)\S*@")


def bare(uri: str) -> str:
    return _USER.sub("", uri).partition("?")[0]


def without_credentials(text: str) -> str:
    uri = os.environ.get("MLFLOW_TRACKING_URI", "")
    in_uri = [uri.partition("://")[2].rpartition("@")[0].split(":", 1)[-1], uri.partition("?")[2]]
    secrets = {*in_uri, *map(unquote, in_uri), *(os.environ.get(name, "") for name in _SECRETS)}
    for secret in sorted(filter(None, secrets), key=len, reverse=True):
        text = text.replace(secret, "***")
    return re.sub(r"\b(Basic|Bearer) [\w+/=.-]{8,}", r"\1 ***", _USER.sub("", text))
