"""What watching an idle fleet costs a gateway, as a part of one core. Linux only.

    python -m benchmarks.idle [--backends 10 100] [--seconds 20] [--redis]

The replicas are simulated, with their metrics pages padded to the size of a real vLLM's.
"""

import argparse
import asyncio
import signal
import tempfile
import time
from contextlib import AsyncExitStack
from pathlib import Path

import uvloop

from benchmarks.dashboard_cost import core_share
from capacity.replica.metrics import metrics_page
from tests.harness import GatewayProcess, WatchedReplica
from tests.redis_server import RedisServer

PAGE_BYTES = 53_000  # of an idle vLLM 0.35
BUCKET = b'vllm:request_prompt_tokens_bucket{engine="0",le="100.0",model_name="sim"} 0.0\n'
WARM_UP_S = 5.0


async def measure(backends: int, seconds: float, with_redis: bool) -> None:
    async with AsyncExitStack() as stack:
        directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        replicas = [WatchedReplica() for _ in range(backends)]
        for replica in replicas:
            await replica.start()
            stack.push_async_callback(replica.kill)
            page = metrics_page(replica.driver)
            replica.override("/metrics", body=page + BUCKET * (PAGE_BYTES // len(BUCKET)))
        config = f"pools: {{main: {{backends: [{', '.join(r.url for r in replicas)}]}}}}\n"
        if with_redis:
            redis = RedisServer(directory)
            stack.push_async_callback(redis.kill)
            await redis.start()
            config += f"redis: {redis.url}\n"
        gateway = GatewayProcess(config, directory)
        stack.push_async_callback(gateway.kill)
        await gateway.start()
        await asyncio.sleep(WARM_UP_S)

        began, calls = time.monotonic(), sum(len(replica.requests) for replica in replicas)
        share = await core_share(gateway.process.pid, seconds)
        calls = sum(len(replica.requests) for replica in replicas) - calls
        rate = calls / (time.monotonic() - began)
        print(f"{backends} backends: {share:.1%} of a core, for {rate:.0f} checks a second")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backends", type=int, nargs="+", default=[10, 100])
    parser.add_argument("--seconds", type=float, default=20)
    parser.add_argument("--redis", action="store_true", help="also share through a redis-server")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the children are ended
    for backends in arguments.backends:
        uvloop.run(measure(backends, arguments.seconds, arguments.redis))


if __name__ == "__main__":
    main()
