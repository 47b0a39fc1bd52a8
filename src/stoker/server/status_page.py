"""Serves the page at `/`. It holds no data: its script asks other routes, with a key."""

import base64
import hashlib
import re
from importlib.resources import files

from aiohttp import web


def page_routes() -> list[tuple[str, web.RouteDef]]:
    html = files(__package__).joinpath("status_page.html").read_text(encoding="utf-8")
    rules = [f"{tag}-src '{_hash_of(tag, html)}'" for tag in ("script", "style")]
    policy = ["default-src 'none'", "connect-src 'self'", "frame-ancestors 'none'", *rules]

    async def page(request: web.Request) -> web.Response:
        headers = {"Content-Security-Policy": "; ".join(policy)}
        return web.Response(text=html, content_type="text/html", headers=headers)

    return [("page", web.get("/", page))]


def _hash_of(tag: str, html: str) -> str:
    (inline,) = re.findall(f"<{tag}>(.*)</{tag}>", html, re.DOTALL)
    return "sha256-" + base64.b64encode(hashlib.sha256(inline.encode()).digest()).decode()
