import os
import subprocess
import sys
import tempfile

import pytest

from tracekit_flower.engines.processes import ProcessGroup

CLUSTER = """
import time
from ray.cluster_utils import Cluster
node = {"num_cpus": 1, "object_store_memory": 100_000_000, "include_dashboard": False, "node_ip_address": "127.0.0.1"}
cluster = Cluster(initialize_head=True, head_node_args=node)
cluster.add_node(**node)
print("address", cluster.address, flush=True)
time.sleep(3600)
"""


@pytest.fixture(scope="module")
def ray_cluster(scratch_home):
    """The address of a two-node cluster. The top conftest's variables and home folder keep it on loopback."""
    pytest.importorskip("ray")
    # A cluster leaves its address in Ray's folder, where every later `ray.init()` on the machine would find it.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        group, variables = ProcessGroup(), {**os.environ, "RAY_TMPDIR": folder}
        try:
            cluster = group.start([sys.executable, "-c", CLUSTER], stdout=subprocess.PIPE, cwd=folder, env=variables)
            with cluster.stdout as output:
                yield next(line for line in output if line.startswith(b"address")).split()[1].decode()
        finally:
            group.close(patience=2)
