"""Puts the daemon's services on its servers: Group, Admin, Diagnostics, health and reflection."""

import asyncio
from collections.abc import Sequence
from typing import Any

import grpc
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_health.v1.health import aio as health_aio
from grpc_reflection.v1alpha import reflection, reflection_pb2_grpc

from sheepgroup.daemon.admin_service import AdminService
from sheepgroup.daemon.diagnostics_service import DiagnosticsService
from sheepgroup.daemon.group_service import GroupService
from sheepgroup.daemon.runner import Runner
from sheepgroup.group.status import Status, StatusReport
from sheepgroup.rpc import admin_pb2_grpc, diagnostics_pb2_grpc, group_pb2_grpc
from sheepgroup.rpc.credentials import Role
from sheepgroup.rpc.server import Context, requires

GROUP = "sheepgroup.v1.Group"
ADMIN = "sheepgroup.v1.Admin"
DIAGNOSTICS = "sheepgroup.v1.Diagnostics"


class _Health(health_aio.HealthServicer):
    Check = requires(Role.READER)(health_aio.HealthServicer.Check)
    Watch = requires(Role.READER)(health_aio.HealthServicer.Watch)


class _Reflection(reflection.aio.ReflectionServicer):
    @requires(Role.READER)
    async def ServerReflectionInfo(self, requests: Any, context: Context) -> None:
        replies: Any = super().ServerReflectionInfo(requests, context)
        async for reply in replies:
            await context.write(reply)


async def add_services(
    servers: Sequence[grpc.aio.Server],
    runner: Runner,
    group: GroupService,
    admin: AdminService,
    diagnostics: DiagnosticsService,
) -> None:
    health = _Health()
    described = _Reflection((GROUP, ADMIN, DIAGNOSTICS, "grpc.health.v1.Health", reflection.SERVICE_NAME))
    for server in servers:
        group_pb2_grpc.add_GroupServicer_to_server(group, server)
        admin_pb2_grpc.add_AdminServicer_to_server(admin, server)
        diagnostics_pb2_grpc.add_DiagnosticsServicer_to_server(diagnostics, server)
        health_pb2_grpc.add_HealthServicer_to_server(health, server)
        reflection_pb2_grpc.add_ServerReflectionServicer_to_server(described, server)  # type: ignore[no-untyped-call]
    answers = health_pb2.HealthCheckResponse
    await health.set(ADMIN, answers.SERVING)
    updates: set[asyncio.Task[None]] = set()

    def show_health(report: StatusReport) -> None:
        for service in ("", GROUP):
            serving = report.status is Status.RUNNING
            update = asyncio.create_task(
                health.set(service, answers.SERVING if serving else answers.NOT_SERVING)
            )
            updates.add(update)
            update.add_done_callback(updates.discard)

    runner.status_listeners.append(show_health)
