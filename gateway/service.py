"""Starts and stops everything that `oncogate serve` runs."""

import os
import socket
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from datetime import UTC
from functools import partial

import uvicorn
from apscheduler.schedulers.background import BackgroundScheduler
from filelock import FileLock, Timeout

from gateway.dicom.listener import listening
from gateway.errors import UsageError
from gateway.logs import failure, log
from gateway.routing import arrivals, commitment, completeness, intake, slide_folders, workflow
from gateway.routing.jobs import Jobs
from gateway.settings import Settings
from gateway.site import Site
from gateway.store import audit
from gateway.store.tables import now
from gateway.web.app import create_app

POLL_S = 0.25
LONGEST_FOLDER_POLL_S = 10


@contextmanager
def running(settings: Settings) -> Iterator[Site]:
    """Everything in the settings is checked before anything listens."""
    os.umask(0o077)
    site = Site(settings)
    site.check_routes()
    _ = site.ehr, site.runtime
    if settings.ehr.folder and not settings.ehr.folder.is_dir():
        raise UsageError(f"ehr.folder: {settings.ehr.folder} is not a folder")
    with ExitStack() as stack:
        try:
            stack.enter_context(FileLock(settings.data_dir / "serve.lock", timeout=0))
        except Timeout:
            raise UsageError(f"data_dir: another OncoGate is serving {settings.data_dir}") from None
        http = stack.enter_context(_bind(settings))
        site.spool.prepare()
        site.pin_models()
        arrivals.retry_unknown_issuers(site)
        with site.database.write() as session:
            audit.record(
                session, "start", live=[r.name for r in settings.routes if r.mode == "live"]
            )
        jobs = stack.enter_context(Jobs(site, workflow.WORKFLOWS))
        stack.enter_context(_dispatching(site, jobs))
        stack.enter_context(_scheduling(site, jobs))
        stack.enter_context(receiving(site))
        if settings.slide_folders:
            stack.enter_context(_watching(site))
        stack.enter_context(_serving(site, jobs, http))
        log.info("service.started", dicom_port=settings.dicom.port, http_port=settings.http.port)
        yield site
    log.info("service.stopped")


def receiving(site: Site) -> AbstractContextManager[None]:
    """The DICOM listener alone."""
    return listening(
        site.settings.dicom,
        partial(intake.receive, site),
        site.spool,
        partial(completeness.sender_finished, site),
        partial(commitment.reported, site),
    )


def _bind(settings: Settings) -> socket.socket:
    address = (settings.http.host, settings.http.port)
    try:
        return socket.create_server(
            address, family=socket.AF_INET6 if ":" in address[0] else socket.AF_INET
        )
    except OSError as error:
        raise UsageError(
            f"http.host, http.port: cannot listen on {address[0]}:{address[1]}: {error.strerror}"
        ) from None


@contextmanager
def _dispatching(site: Site, jobs: Jobs) -> Iterator[None]:
    wanted, stopping = threading.Event(), threading.Event()
    site.nudge = wanted.set

    def loop() -> None:
        while not stopping.is_set():
            wanted.clear()
            try:
                workflow.dispatch(site, jobs)
            except Exception as error:
                log.error("dispatch.failed", **failure(error))
                stopping.wait(5)
            wanted.wait(POLL_S)

    thread = threading.Thread(target=loop, name="dispatch", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


@contextmanager
def _watching(site: Site) -> Iterator[None]:
    """Polls, since a network share reports no changes. One that is not mounted yet is awaited."""
    watcher, stopping = slide_folders.Watcher(site), threading.Event()
    quiet_s = min(folder.quiet_period.total_seconds() for folder in site.settings.slide_folders)

    def loop() -> None:
        while not stopping.is_set():
            try:
                watcher.look(stopping.is_set)
            except Exception as error:
                log.error("slide_folders.failed", **failure(error))
            stopping.wait(min(max(quiet_s / 2, POLL_S), LONGEST_FOLDER_POLL_S))

    thread = threading.Thread(target=loop, name="slide folders", daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join()


@contextmanager
def _scheduling(site: Site, jobs: Jobs) -> Iterator[None]:
    scheduler = BackgroundScheduler(
        timezone=UTC, job_defaults={"coalesce": True, "misfire_grace_time": None}
    )
    for route in site.settings.routes:
        seconds = route.recheck_every.total_seconds()
        scheduler.add_job(
            jobs.start,
            "interval",
            (workflow.recheck, route.name),
            seconds=seconds,
            next_run_time=now(),
        )
    scheduler.add_job(jobs.prune, "interval", minutes=10)
    scheduler.start()
    try:
        yield
    finally:
        scheduler.shutdown()


@contextmanager
def _serving(site: Site, jobs: Jobs, listener: socket.socket) -> Iterator[None]:
    app = create_app(site, partial(jobs.start, workflow.notified))
    config = uvicorn.Config(
        app, log_config=None, access_log=False, server_header=False, timeout_graceful_shutdown=5
    )
    server = uvicorn.Server(config)
    thread = threading.Thread(target=server.run, args=([listener],), name="http", daemon=True)
    thread.start()
    try:
        yield
    finally:
        server.should_exit = True
        thread.join()
