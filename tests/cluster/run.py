"""Deliver rows on a cluster while it breaks. As root: python -m tests.cluster.run CLUSTER"""

import argparse
import logging
import os
import signal
import sys
import tempfile
import time
from pathlib import Path

from tests.cluster.galera import Galera
from tests.cluster.network import Network
from tests.cluster.replication import Asynchronous, Synchronous

CLUSTERS = {"galera": Galera, "synchronous": Synchronous, "asynchronous": Asynchronous}


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("cluster", choices=CLUSTERS)
    parser.add_argument("--shape", choices=["plain", "in-order", "limited"], default="plain")
    parser.add_argument("--faults", nargs="+", help="in place of the cluster's own plan")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--lease", type=float, default=9)
    parser.add_argument("--sabotage", default="none", help="a function in tests/chaos/sabotage.py")
    args = parser.parse_args()
    kind = CLUSTERS[args.cluster]
    faults, known = args.faults or kind.plan, {*kind.plan, "calm"}
    if not known.issuperset(faults):
        parser.error(f"choose the faults among {sorted(known)}")
    if os.geteuid():
        parser.error("only root can make network namespaces")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that they are removed
    logging.getLogger("sqlalchemy.pool").setLevel("CRITICAL")  # a cut-off node refuses a ROLLBACK
    folder = Path(tempfile.mkdtemp(prefix=f"chaos-{args.cluster}-"))
    print(f"{args.cluster}, {args.shape}: logs in {folder}", flush=True)
    with Network() as network:
        options = {name: getattr(args, name) for name in ("shape", "lease", "seed", "sabotage")}
        chaos, began = kind(network, folder, **options), time.monotonic()
        broken, repeats = chaos.run(None, faults, slow=0.001, patience=3 * args.lease)
        seconds = time.monotonic() - began
        print(f"  {len(chaos.bodies):,} rows in {seconds:.0f} s, {dict(chaos.inflicted)}")
        for what, figure in chaos.figures().items():
            print(f"  {what}: {figure}")
    for reason, count in repeats.most_common():
        print(f"  {count:6} repeated: {reason}")
    print(f"  {len(broken):6} broken promises", *broken[:10], sep="\n    ")
    sys.exit(bool(broken))


if __name__ == "__main__":
    main()
