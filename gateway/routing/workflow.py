"""The path of a study, from the socket to the SR.

    intake ─▶ route ─▶ join ─▶ infer ─▶ report ─▶ deliver

Intake (`intake.receive`) runs on the listener's thread. Each function below is one short durable
job. Jobs never wait: they leave a row with a due time, and `dispatch` starts the next job for it.
A step that a crash interrupted runs again, so every step may be repeated. Steps pass only ids.
"""

from sqlalchemy import select

from gateway.routing import arrivals, cases, deliveries, results, sweep
from gateway.routing.jobs import Jobs, Step, Workflow
from gateway.site import Site
from gateway.store.tables import Delivery, StudyRow, Watch, now


def route_study(step: Step, study_id: str) -> None:
    step(arrivals.route, study_id)


def assess(step: Step, watch_id: str) -> None:
    for draft in step(cases.join, watch_id):
        for scored in step(results.infer, draft):
            for withdrawal in step(results.report, scored):
                step(results.report, withdrawal)


def deliver(step: Step, destination: str) -> None:
    for delivery in step(deliveries.next_batch, destination):
        step(deliveries.deliver, delivery)


def recheck(step: Step, route_name: str) -> None:
    step(sweep.sweep, route_name, True)


def notified(step: Step, route_name: str) -> None:
    step(sweep.sweep, route_name, False)


# How many of each may run at once. A destination that is down takes only its own place.
WORKFLOWS: dict[Workflow, int] = {route_study: 2, assess: 4, deliver: 16, recheck: 2, notified: 2}


def dispatch(site: Site, jobs: Jobs) -> None:
    """Starts a job for each row that is due, oldest first, unless it has one already."""
    with site.database.read() as session:
        studies, watches = (
            session.scalars(
                select(table.id).where(table.due_at <= now()).order_by(table.due_at).limit(32)
            ).all()
            for table in (StudyRow, Watch)
        )
        destinations = session.scalars(
            deliveries.due().with_only_columns(Delivery.destination).distinct()
        ).all()
    for workflow, keys in ((deliver, destinations), (route_study, studies), (assess, watches)):
        for key in keys:
            jobs.start(workflow, key)
