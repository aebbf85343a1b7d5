"""Who may call what. A key travels in a header, which another site's page can neither read nor send."""

import hmac
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from urllib.parse import urlsplit

from fastapi import HTTPException, Request, Response
from fastapi.responses import JSONResponse

from hetrlhf.serve.store import Store

MOST_REQUEST_BYTES = 8_000_000
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; base-uri 'none'; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class Access:
    token: str
    store: Store

    @property
    def scoring_key(self) -> str:
        """It only scores: some trainers must put a key in the address, where their logs may show it."""
        return hmac.new(self.token.encode(), b"scoring", "sha256").hexdigest()[:32]

    def require_owner(self, key: str, or_scoring: bool = False) -> None:
        if not (_same(key, self.token) or (or_scoring and _same(key, self.scoring_key))):
            raise HTTPException(401, "this needs the owner's token, as Authorization: Bearer TOKEN")

    def person(self, key: str, annotator: str | None) -> str:
        """Whom a request is about: the link's own person, or anyone whom the owner names."""
        if _same(key, self.token):
            if annotator is None:
                raise HTTPException(400, "name an annotator")
            return annotator
        if (own := self.store.owner_of(key)) is None:
            raise HTTPException(401, "this link is not valid; ask for a new one")
        if annotator not in (None, own):
            raise HTTPException(403, "a link opens only its own person")
        return own


async def guarded(request: Request, call_next: Callable[[Request], Awaitable[Response]]) -> Response:
    """Refuse by the headers alone, before any of a body is read."""
    headers = request.headers
    origin = headers.get("origin")
    # Behind a proxy the host differs, and then a browser's own word counts.
    ours = origin is None or urlsplit(origin).netloc == headers.get("host")
    if not ours and headers.get("sec-fetch-site") != "same-origin":
        response: Response = JSONResponse({"detail": "another site's page cannot call this server"}, 403)
    elif "transfer-encoding" in headers:
        response = JSONResponse({"detail": "give the request's Content-Length"}, 411)
    elif int(headers.get("content-length", 0)) > MOST_REQUEST_BYTES:
        response = JSONResponse({"detail": f"a request is limited to {MOST_REQUEST_BYTES:,} bytes"}, 413)
    else:
        response = await call_next(request)
    response.headers.update(_HEADERS)
    return response


def _same(given: str, secret: str) -> bool:
    return hmac.compare_digest(given.encode(), secret.encode())
