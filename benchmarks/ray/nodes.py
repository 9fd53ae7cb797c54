"""Run by `Confined`: start a node of one cluster for each name that is read. The first is the head."""

import os
import socket
import sys

if __name__ == "__main__":
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Ray starts only where loopback is the one network interface.")

    from ray.cluster_utils import Cluster  # Ray's own way to have several nodes on one machine

    cluster = Cluster(shutdown_at_exit=False)
    for number, name in enumerate(map(str.strip, sys.stdin)):
        os.environ.update(NODE=name, ENVYARD_CACHE=os.path.expanduser(f"~/{name}"))
        cluster.add_node(**({} if number else {"gcs_server_port": 6379, "include_dashboard": False}))
        print(f"started {name}", flush=True)
