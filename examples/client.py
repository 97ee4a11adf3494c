"""Asks a running weir over gRPC whether a user may log in, from blocking code or from asyncio.

    pip install grpcio grpcio-tools
    weir serve --rules config
    python examples/client.py [--async] [--addr 127.0.0.1:8081] USER

It tries seven times, and prints the HTTP status that a service would answer each with.
"""

import argparse
import asyncio
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

# grpcio-tools compiles the stubs as they are imported. A real project generates them once, with
# grpc_tools.protoc.
sys.path.append(str(Path(__file__).resolve().parent.parent / "proto"))
messages, services = grpc.protos_and_services("envoy/service/ratelimit/v3/rls.proto")


@dataclass(frozen=True)
class Decision:
    allowed: bool
    remaining: int | None
    """None if no limit applies."""
    wait: int
    """Seconds until a denied call would pass, or else until the whole limit is back."""


def _request(domain: str, entries: dict[str, str], cost: int) -> Any:
    descriptor = {
        "entries": [{"key": key, "value": value} for key, value in entries.items()],
        "hits_addend": {"value": cost},
    }
    return messages.RateLimitRequest(domain=domain, descriptors=[descriptor])


def _decision(response: Any) -> Decision:
    status = response.statuses[0]
    return Decision(
        allowed=response.overall_code != messages.RateLimitResponse.OVER_LIMIT,
        remaining=status.limit_remaining if status.HasField("current_limit") else None,
        wait=status.duration_until_reset.seconds,
    )


class Client:
    """A denial is a Decision. A failed call raises grpc.RpcError, and the caller chooses to fail open or closed."""

    def __init__(self, channel: grpc.Channel, timeout: float = 1.0) -> None:
        self._call = services.RateLimitServiceStub(channel).ShouldRateLimit
        self._timeout = timeout

    def check(self, domain: str, entries: dict[str, str], cost: int = 1) -> Decision:
        return _decision(self._call(_request(domain, entries, cost), timeout=self._timeout))


class AsyncClient:
    """Client, for asyncio."""

    def __init__(self, channel: grpc.aio.Channel, timeout: float = 1.0) -> None:
        self._call = services.RateLimitServiceStub(channel).ShouldRateLimit
        self._timeout = timeout

    async def check(self, domain: str, entries: dict[str, str], cost: int = 1) -> Decision:
        return _decision(await self._call(_request(domain, entries, cost), timeout=self._timeout))


def log_in(address: str, entries: dict[str, str]) -> list[Decision]:
    with grpc.insecure_channel(address) as channel:
        client = Client(channel, timeout=30)
        return [client.check("demo", entries) for _ in range(7)]


async def log_in_async(address: str, entries: dict[str, str]) -> list[Decision]:
    async with grpc.aio.insecure_channel(address) as channel:
        client = AsyncClient(channel, timeout=30)
        return [await client.check("demo", entries) for _ in range(7)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("user")
    parser.add_argument("--addr", default="127.0.0.1:8081")
    parser.add_argument("--async", dest="use_async", action="store_true")
    args = parser.parse_args()

    entries = {"path": "/login", "user": args.user}
    try:
        decisions = asyncio.run(log_in_async(args.addr, entries)) if args.use_async else log_in(args.addr, entries)
    except grpc.RpcError as error:
        sys.exit(f"{args.addr}: {error.code().name}: {error.details()}")
    for decision in decisions:
        print(f"200 remaining={decision.remaining}" if decision.allowed else f"429 retry_after={decision.wait}")


if __name__ == "__main__":
    main()
