"""What one task of a sliced `einsum` costs on a local Dask cluster, when the task itself has no work.

python benchmarks/cluster.py
"""

import time

import numpy as np
from distributed import Client, get_task_stream

import pullback as pb

LOOPBACK = {"host": "127.0.0.1", "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}


def main():
    x = pb.asarray(np.random.default_rng(0).standard_normal((64, 64)))
    with Client(n_workers=2, threads_per_worker=1, dashboard_address=None, **LOOPBACK) as client:

        def seconds():
            start = time.perf_counter()
            float(pb.einsum("ij,jk,ki->", x, x, x, executor=client))
            return time.perf_counter() - start

        with get_task_stream(client) as stream:
            seconds()
        tasks = sum("einsum-slices" in str(record["key"]) for record in stream.data)
        median = np.median([seconds() for _ in range(7)])
    print(f"{tasks} tasks in {median:.2f} s: {1e3 * median / tasks:.1f} ms each")


if __name__ == "__main__":
    main()
