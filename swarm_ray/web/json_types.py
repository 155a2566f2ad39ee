"""The type of the page's requests and responses."""

from typing import Any

type JsonObject = dict[str, Any]
