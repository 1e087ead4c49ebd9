"""The server of a review page. Only the one who has its address, on this machine, gets anything."""

import asyncio
import atexit
import getpass
import html
import io
import json
import logging
import secrets
import socket
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import lru_cache
from importlib.resources import files
from pathlib import Path
from typing import Any, Self

from PIL import Image
from tornado import httpserver, netutil, web

from dkt.core.errors import InputError, ObjectStoreError, counting_left_out
from dkt.io.output import claim
from dkt.review.label_file import NotSavedError
from dkt.review.session import Session

logger = logging.getLogger(__name__)

_LOCAL = ("127.0.0.1", "localhost", "[::1]")
_HEADERS = {
    "Content-Security-Policy": "default-src 'none'; script-src 'self'; style-src 'self'; "
    "img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}
_TYPES = {"html": "text/html", "css": "text/css", "js": "text/javascript", "svg": "image/svg+xml"}
_SIDES = {"small": 400, "large": 4096}  # pixels, at most
_LARGEST_REQUEST = 2**23

_running: dict[Path, "ReviewPage"] = {}


class ReviewPage:
    """A review page, which is served in the background until `close` or the program's end.

    In a notebook it shows as a link. Everything is saved as it is done, so there is no more to do
    at the end.

    Attributes
    ----------
    url
        Its address, with the token that admits whoever has it.
    path
        The file of labels.
    """

    def __init__(self, session: Session, port: int = 0) -> None:
        self.path, self._session = session.file.path, session
        self._token, self._tickets = secrets.token_urlsafe(24), set[str]()
        self._actions, self._decoders = ThreadPoolExecutor(1), ThreadPoolExecutor(3)
        self._thumbnail = lru_cache(1024)(self._jpeg)
        ready: Future[int] = Future()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._serve(port, ready)))
        self._thread.daemon = True
        self._thread.start()
        self._port = ready.result()
        self.url = f"http://127.0.0.1:{self._port}/{self._token}/"
        _running[self.path.resolve()] = self
        atexit.register(self.close)

    @property
    def tunnel(self) -> str:
        """The command that leads to the page from another machine."""
        login = f"{getpass.getuser()}@{socket.gethostname()}"
        return f"ssh -N -L {self._port}:127.0.0.1:{self._port} {login}"

    def ticket(self) -> str:
        """Return an address that works once. Other users can see a browser's command line."""
        self._tickets.add(ticket := secrets.token_urlsafe(24))
        return f"http://127.0.0.1:{self._port}/{ticket}/"

    def wait(self) -> None:
        """Return once the page is closed."""
        self._thread.join()

    def close(self) -> None:
        """Stop serving, and let other runs write the file."""
        if _running.get(self.path.resolve()) is self:
            del _running[self.path.resolve()]
            atexit.unregister(self.close)
            self._stop()
            self._stopped.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Review of {self.path} at {self.url}>"

    def _repr_html_(self) -> str:
        link = f'<a href="{self.url}" target="_blank" rel="noreferrer">Open the review page</a>'
        return (
            f"<p>{link}. It saves to {html.escape(str(self.path))}. From another machine, first "
            f"run <code>{html.escape(self.tunnel)}</code></p>"
        )

    async def _serve(self, port: int, ready: Future[int]) -> None:
        stop, loop = asyncio.Event(), asyncio.get_running_loop()
        self._stop, self._stopped = lambda: loop.call_soon_threadsafe(stop.set), threading.Event()
        with ExitStack() as stack:
            stack.callback(self._stopped.set)
            try:
                stack.enter_context(claim(self.path))
                self._session.open()
                sockets = _bind(port)
            except Exception as error:
                stack.close()
                ready.set_exception(error)
                return
            page = {"page": self}
            routes: Any = [
                (r"/[\w-]+/pictures/(small|large)/([0-9]{1,12})", _Picture, page),
                (r"/[\w-]+/actions/([a-z_]+)", _Action, page),
                (r"/[\w-]+/([a-z]+\.[a-z]+)?", _File, page),
                (r".*", _Guarded, page),
            ]
            application = web.Application(routes, log_function=lambda handler: None)
            server = httpserver.HTTPServer(application, max_body_size=_LARGEST_REQUEST)
            server.add_sockets(sockets)
            ready.set_result(sockets[0].getsockname()[1])
            await stop.wait()
            server.stop()
            await server.close_all_connections()
            self._decoders.shutdown(cancel_futures=True)
            self._actions.shutdown()
            with suppress(InputError):  # the journal has what cannot be put back now
                self._session.file.refresh()

    def _jpeg(self, number: int, side: int) -> bytes:
        """Encode the pixels that a model gets, so that a browser finds no EXIF to turn them by."""
        with counting_left_out():
            image = Image.fromarray(self._session.pixels(number, side))
        image.thumbnail((side, side))
        image.save(content := io.BytesIO(), "JPEG", quality=90)
        return content.getvalue()


def close_page(path: Path) -> None:
    """Close this process's page of a file, as when a notebook's cell is run again."""
    if page := _running.get(path.resolve()):
        page.close()


def _bind(port: int) -> list[socket.socket]:
    try:
        return netutil.bind_sockets(port, "127.0.0.1")
    except (OSError, OverflowError) as error:
        raise InputError(f"--port {port} cannot be used ({error}). Choose another.") from None


class _Guarded(web.RequestHandler):
    """Refuses a request without the token, or one that another site has caused.

    The token is part of every path. A cookie would also go to every other port of this machine.
    """

    def initialize(self, page: ReviewPage) -> None:
        self.page = page

    def set_default_headers(self) -> None:
        for name, value in _HEADERS.items():
            self.set_header(name, value)

    def prepare(self) -> None:
        request, token = self.request, self.request.path[1:].partition("/")[0]
        is_own = request.headers.get("Origin") == f"http://{request.host}"
        if request.host_name not in _LOCAL or not (request.method == "GET" or is_own):
            self.refuse(403, "Only the page itself, on this machine, is answered.")
        elif token in self.page._tickets:
            self.page._tickets.remove(token)
            self.redirect(f"/{self.page._token}/")
        elif not secrets.compare_digest(token.encode(), self.page._token.encode()):
            self.refuse(403, "Open the address that dkt printed last, with its token.")
        elif request.path == f"/{token}":
            self.redirect(f"/{token}/")
        elif type(self) is _Guarded:
            self.refuse(404, "There is no such page.")

    def refuse(self, status: int, message: str) -> None:
        self.set_status(status)
        self.set_header("Content-Type", "text/plain; charset=utf-8")
        self.finish(message.encode(errors="backslashreplace"))

    def write_error(self, status_code: int, **details: Any) -> None:
        self.refuse(status_code, "dkt could not do that. The terminal may say why.")


class _File(_Guarded):
    def get(self, name: str | None) -> None:
        name = {None: "page.html", "job.js": f"{self.page._session.job}.js"}.get(name, name) or ""
        home = (
            files("dkt.report") / "templates"
            if name == "theme.css"
            else files(__package__) / "static"
        )
        if not (home / name).is_file():
            return self.refuse(404, "There is no such file.")
        self.set_header("Content-Type", f"{_TYPES[name.partition('.')[2]]}; charset=utf-8")
        self.write((home / name).read_bytes())


class _Picture(_Guarded):
    async def get(self, size: str, number: str) -> None:
        page = self.page
        if int(number) >= page._session.pictures:
            return self.refuse(404, "There is no such picture.")
        encode = page._thumbnail if size == "small" else page._jpeg
        try:
            self.write(
                await asyncio.wrap_future(page._decoders.submit(encode, int(number), _SIDES[size]))
            )
        except InputError as error:
            return self.refuse(404, str(error))
        except ObjectStoreError as error:
            return self.refuse(503, str(error))
        self.set_header("Content-Type", "image/jpeg")
        self.set_header("Cache-Control", "private, max-age=600")


class _Action(_Guarded):
    async def post(self, name: str) -> None:
        session = self.page._session
        if name not in session.actions:
            return self.refuse(404, "There is no such action.")
        try:
            acting = self.page._actions.submit(session.act, name, json.loads(self.request.body))
            self.write(await asyncio.wrap_future(acting))
        except InputError as error:
            self.refuse(507 if isinstance(error, NotSavedError) else 422, str(error))
        except ObjectStoreError as error:
            self.refuse(503, str(error))
        except (TypeError, ValueError, LookupError, AttributeError) as error:
            logger.debug("The action %s failed.", name, exc_info=True)
            self.refuse(400, f"The request is not understood: {error!r}")
