"""What the viewer and the served agent share of HTTP: who may call, errors, and listening."""

import base64
import contextlib
import logging
import os
from collections.abc import AsyncIterator, Callable, Sequence
from ssl import SSLContext

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError
from aiohttp.typedefs import Handler
from pydantic import ValidationError

from surfrl import errors
from surfrl.config.rpc import RpcConfig
from surfrl.host.addresses import host_of, is_loopback
from surfrl.host.secrets import redact
from surfrl.rpc import security

HEALTH_PATH = "/healthz"  # needs no token
_STATUSES = {
    errors.InputError: 400,
    errors.NotFoundError: 404,
    errors.ConflictError: 409,
    errors.TooLongError: 422,
    errors.BusyError: 429,
    errors.SiteError: 502,
}

# aiohttp logs a traceback for each malformed request, quoting headers that may hold the token.
_log = logging.getLogger("surfrl.http")
_log.addFilter(
    lambda line: not (line.exc_info and isinstance(line.exc_info[1], HttpProcessingError))
)


def _as_text(status: int, message: str) -> web.Response:
    return web.Response(status=status, text=message)


def guarded_application(
    refusal: Callable[[int, str], web.Response] = _as_text, max_body: int = 2**20
) -> web.Application:
    """With a token, every request needs it. Without, it must name a loopback host.

    A web page can point its own name at 127.0.0.1, but cannot change the Host that it sends.
    `refusal` writes the reply for a status and its message.
    """
    token, variable = security.token(), security.TOKEN_VARIABLE

    @web.middleware
    async def guard(request: web.Request, handler: Handler) -> web.StreamResponse:
        if request.path != HEALTH_PATH:
            if token and not security.same_secret(_secret(request), token):
                reply = refusal(401, f"Give {variable} as a bearer token, or as the password.")
                reply.headers["WWW-Authenticate"] = 'Basic realm="surfrl"'
                return reply
            if not token and not is_loopback(host_of(request.headers.get("Host", ""))):
                return refusal(403, f"Call this server as localhost, or set {variable}.")
        try:
            return await handler(request)
        except errors.SurfrlError as error:
            known = (_STATUSES[kind] for kind in type(error).__mro__ if kind in _STATUSES)
            return refusal(next(known, 503), redact(str(error)))
        except web.HTTPError as error:
            return refusal(error.status, error.text or error.reason)

    return web.Application(middlewares=[guard], client_max_size=max_body)


def bad_request(error: ValidationError) -> errors.InputError:
    first = error.errors()[0]
    name = ".".join(map(str, first["loc"]))[:80] or "The request"
    return errors.InputError(f"{name}: {first['msg']}.")


@contextlib.asynccontextmanager
async def listening(
    app: web.Application, rpc: RpcConfig, ports: Sequence[int], tls: SSLContext | None = None
) -> AsyncIterator[str]:
    """Serves at `rpc.host` on the first of the ports that is free, and gives the address."""
    security.check_exposure(rpc)
    runner = web.AppRunner(
        app, access_log=None, logger=_log, shutdown_timeout=1, handler_cancellation=True
    )
    await runner.setup()
    try:
        await _bind(runner, rpc, ports, tls)
        bound = runner.addresses[0][1]
        address = f"localhost:{bound}" if rpc.everywhere else rpc.address(bound)
        yield f"{'https' if tls else 'http'}://{address}/"
    finally:
        await runner.cleanup()


async def _bind(
    runner: web.AppRunner, rpc: RpcConfig, ports: Sequence[int], tls: SSLContext | None
) -> None:
    for port in ports:
        if not 0 <= port < 65536:
            raise errors.InputError(f"--port is {port}. Choose one from 1 to 65535.")
        try:
            return await web.TCPSite(runner, rpc.host.strip("[]"), port, ssl_context=tls).start()
        except OSError as error:
            number = error.errno or 0  # negative for a name that does not resolve
            cause = os.strerror(number) if number > 0 else error.strerror
    raise errors.InputError(
        f"Cannot listen on {rpc.address(port)}: {cause}. Choose another --port, or check rpc.host."
    )


def _secret(request: web.Request) -> str | bytes:
    scheme, _, given = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() != "basic":
        return given if scheme.lower() == "bearer" else ""
    try:
        return base64.b64decode(given, validate=True).partition(b":")[2]
    except ValueError:
        return ""
