"""Admin calls that read this machine's stored load tests.

The load tester brings NumPy and SciPy, so it is imported in a thread, and only once there is a run to read.
"""

import asyncio

from fastapi import APIRouter, Response

from engines.paths import state_dir
from gateway.admin.replies import json_response
from gateway.errors import ApiError
from loadtests.errors import LoadTestError


def report_routes() -> APIRouter:
    routes = APIRouter()

    @routes.get("/reports")
    async def list_runs() -> Response:
        """Newest first."""
        return json_response({"runs": await asyncio.to_thread(_listings)})

    @routes.get("/reports/{run_id}")
    async def show_run(run_id: int) -> Response:
        """One run's report, as an HTML file."""
        download = {"content-disposition": f'attachment; filename="run-{run_id}.html"'}
        return Response(await asyncio.to_thread(_page, run_id), headers=download, media_type="text/html")

    return routes


def _listings() -> list[dict[str, object]]:
    if not (state_dir() / "runs.sqlite").exists():
        return []
    from loadtests.store import RunStore

    try:
        return [listing._asdict() for listing in RunStore().list()]
    except LoadTestError as error:
        raise ApiError(503, "state_unavailable", str(error)) from None


def _page(run_id: int) -> str:
    from loadtests.reports.html import render_html
    from loadtests.store import RunStore

    try:
        return render_html(RunStore().load(run_id))
    except LoadTestError as error:
        raise ApiError(404, "run_not_found", str(error)) from None
