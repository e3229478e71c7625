"""Starts the engine and serves it until a signal comes or a worker fails."""

import logging
import os
import signal
import sys
import time
from collections import deque

import msgspec
import uvicorn
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

from engine.config.options import Options, ServerOptions
from engine.frontend.frontend import Frontend
from engine.frontend.hosts import run_if_other_host
from engine.server.app import make_app
from engine.server.control import add_control_routes
from engine.server.dispatch import Dispatcher
from engine.server.listener import BACKLOG, bind, connection_settings, listen
from engine.server.metrics import add_metrics
from engine.server.middleware import Guards
from engine.server.openai.adapters import check_adapter_options
from engine.server.shutdown import DrainingServer
from engine.utils.console import log
from engine.utils.process import quieten_collector

# The GIL's switch interval. The event loop makes a system call for each stream, and after each one may wait this long
# for a busy thread.
_SECONDS_A_TURN = 0.0005


def serve(options: Options, settings: ServerOptions) -> None:
    began = time.monotonic()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))  # unwinds, which ends the workers
    key = os.environ.pop("VLLM_API_KEY", "").strip()  # or the workers would inherit it
    settings = msgspec.structs.replace(
        settings,
        api_key=settings.api_key or [key] * bool(key),
        served_model_name=settings.served_model_name or [options.model],
    )
    run_if_other_host(options)  # the others take no port
    check_adapter_options(options, settings)
    tls, keep_alive = connection_settings(settings)
    with bind(settings) as listener:
        frontend = Frontend(options)
        try:
            server = _make_server(frontend, options, settings, keep_alive)
            server.config.ssl = tls
            quieten_collector()
            sys.setswitchinterval(_SECONDS_A_TURN)
            log.info("Ready in %.1f s at %s", time.monotonic() - began, listen(listener, settings))
            server.run([listener])
            server.raise_cause()
        finally:
            frontend.close()


def _make_server(frontend: Frontend, options: Options, settings: ServerOptions, keep_alive: int) -> DrainingServer:
    dispatcher = Dispatcher(frontend, settings.served_model_name[0])
    routes = make_app(dispatcher, settings)
    if options.enable_sleep_mode and settings.api_key:
        add_control_routes(routes, frontend.control)
    elif options.enable_sleep_mode:
        log.warning("The routes for sleep and weight updates are off: they also need --api-key.")
    if settings.disable_fastapi_docs:
        pages = (routes.docs_url, routes.redoc_url, routes.openapi_url, routes.swagger_ui_oauth2_redirect_url)
        routes.routes[:] = [route for route in routes.routes if getattr(route, "path", "") not in pages]
    guards = Guards(routes, settings, dispatcher.count_open)
    add_metrics(routes, dispatcher, guards, options)
    config = uvicorn.Config(
        with_cors(guards, settings),
        ws="none",
        backlog=BACKLOG,
        log_level="warning",
        timeout_keep_alive=keep_alive,
    )
    logging.getLogger("uvicorn.error").addFilter(_RateLimit())
    config.load()
    return DrainingServer(config, guards, dispatcher, settings)


class _RateLimit(logging.Filter):
    """Passes ten of uvicorn's messages a minute. It logs one for each malformed request that any client sends."""

    def __init__(self) -> None:
        super().__init__()
        self._times: deque[float] = deque(maxlen=10)

    def filter(self, record: logging.LogRecord) -> bool:
        now = time.monotonic()
        if len(self._times) == self._times.maxlen and now - self._times[0] < 60:
            return False
        self._times.append(now)
        return True


def with_cors(app: ASGIApp, settings: ServerOptions) -> ASGIApp:
    """Adds CORS outside the guards: a browser's preflight carries no key, and a page should read a refusal."""
    if not settings.allowed_origins:
        return app
    return CORSMiddleware(
        app,
        allow_origins=settings.allowed_origins,
        allow_methods=settings.allowed_methods or ["*"],
        allow_headers=settings.allowed_headers or ["*"],
        allow_credentials=settings.allow_credentials,
    )
